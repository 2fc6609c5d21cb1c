//! Calls that look into an endpoint or force its timers.
//!
//! Most serve the simulation and the state search in `tests/sim`. `id::Manager` also uses
//! `is_disconnecting` and `forget_port`.

use std::time::Instant;

use ibcm_mad::CommId;

use crate::{Endpoint, State};

/// The part of a connection that changes as its handshake and disconnect go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Snapshot {
    /// Our comm ID.
    pub id: CommId,
    /// Its state.
    pub state: State,
    /// The peer's comm ID, once known.
    pub peer: Option<CommId>,
    /// The ID of the exchange under way.
    pub transaction_id: u64,
    /// How often a message that awaits its answer may still be resent.
    pub resends_left: Option<u8>,
    /// Whether an MRA has come for that message.
    pub extended_by_mra: bool,
    /// Whether its timer runs.
    pub timed: bool,
    /// How many of the peer's comm IDs and QPNs are indexed as this connection's.
    pub peer_keys: usize,
    /// Whether the layer above has released it.
    pub released: bool,
}

impl Endpoint {
    /// Every connection, in the order of comm IDs. Unlike other calls, it looks at them all.
    pub fn snapshots(&self) -> Vec<Snapshot> {
        let snapshots = self.connections.iter().map(|(&id, connection)| {
            let unanswered = connection.unanswered.as_ref();
            let mut peer_keys = 0;
            connection.for_each_peer_key(|key| {
                peer_keys += usize::from(self.by_peer_key.get(&key) == Some(&id))
            });
            Snapshot {
                id,
                state: connection.state,
                peer: connection.peer.map(|peer| peer.id),
                transaction_id: connection.transaction_id,
                resends_left: unanswered.map(|it| it.resends_left),
                extended_by_mra: unanswered.is_some_and(|it| it.extended_by_mra),
                timed: connection.deadline.is_some(),
                peer_keys,
                released: connection.is_released(),
            }
        });
        let mut snapshots: Vec<_> = snapshots.collect();
        snapshots.sort_by_key(|snapshot| snapshot.id);
        snapshots
    }

    /// Whether no connection is left, nor a key or timer of one.
    pub fn is_empty(&self) -> bool {
        self.connections.is_empty() && self.by_peer_key.is_empty() && self.next_deadline().is_none()
    }

    /// How many refused or closed requests are remembered.
    pub fn remembered_requests(&self) -> usize {
        self.closed.len()
    }

    /// Forgets the refused and closed requests, so that a late copy is a new request, as it is to
    /// Linux.
    pub fn forget_requests(&mut self) {
        self.closed = Default::default();
    }

    /// Whether a DREQ of ours awaits its answer. It may look at every connection.
    pub fn is_disconnecting(&self) -> bool {
        self.connections.values().any(|connection| connection.state == State::DisconnectSent)
    }

    /// Forgets the released connections of a port that has gone, without awaiting DREPs or the end
    /// of time-wait. It looks at every connection.
    pub fn forget_port(&mut self, now: Instant, port: crate::PortId) {
        let gone = self.connections.iter().filter(|(_, it)| it.link.port.id == port);
        let mut gone: Vec<_> = gone.filter(|(_, it)| it.is_released()).map(|(&id, _)| id).collect();
        gone.sort();
        for id in gone {
            self.set_state(now, id, State::Idle);
        }
    }

    /// When a connection's timer runs out.
    pub fn deadline(&self, id: CommId) -> Option<Instant> {
        let connection = self.connections.get(&id)?;
        let is_waiting = connection.state == State::TimeWait;
        let timers = if is_waiting { &self.time_waits } else { &self.deadlines };
        Some(self.clock.instant(timers.time(connection.deadline?)))
    }

    /// The earliest that a connection will give up on its unanswered message.
    pub fn gives_up_at(&self, id: CommId) -> Option<Instant> {
        let unanswered = self.connections.get(&id)?.unanswered.as_ref()?;
        let spent = unanswered.due + unanswered.interval * u64::from(unanswered.resends_left);
        let extension = unanswered.early_resend.and_then(|early_resend| early_resend.extension);
        Some(self.clock.instant(extension.map_or(spent, |extension| extension.until.max(spent))))
    }

    /// Sends an early copy, if the connection may, whether or not its message looks lost.
    pub fn resend_early(&mut self, id: CommId) {
        let unanswered = self.connections.get(&id).and_then(|it| it.unanswered.as_ref());
        if unanswered.is_some_and(|unanswered| unanswered.early_resend.is_some()) {
            self.resend(id);
        }
    }

    /// Ends a connection's interval or time-wait, if one runs, whether or not it is due.
    pub fn expire(&mut self, now: Instant, id: CommId) {
        if self.deadline(id).is_some() {
            self.on_timeout(now, id);
        }
    }
}
