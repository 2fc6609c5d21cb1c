//! Calls for an endpoint that shares its ports with other processes through the broker.
//!
//! The broker keeps a record of each connection, to route its MADs. The endpoint reports when a
//! record can go, and the broker can ask it to end a connection that may be stale.

use std::time::Instant;

use ibcm_mad::CommId;
use ibcm_mad::cm::CLASS_VERSION;

use crate::peer_key::PeerKey;
use crate::{CommIds, Endpoint, Event, PortId, State};

impl Endpoint {
    /// Turns on the reports of [`poll_closed`](Self::poll_closed).
    pub fn report_closed(&mut self) {
        self.closed_ids.get_or_insert_default();
    }

    /// The next connection or request that is over. Drain the MADs first.
    pub fn poll_closed(&mut self) -> Option<CommIds> {
        self.closed_ids.as_mut()?.pop_front()
    }

    /// Reports an ending for these comm IDs, unless they are those of an open connection.
    pub fn report_if_ended(&mut self, comm_ids: CommIds) {
        let theirs = comm_ids.theirs.map(|(at, guid, id)| PeerKey::comm_id(at, guid, id));
        let id = comm_ids.ours.or_else(|| self.by_peer_key.get(&theirs?).copied());
        if id.is_none_or(|id| matches!(self.state(id), State::TimeWait | State::Idle)) {
            self.push_closed(comm_ids);
        }
    }

    /// Ends a connection that its peer may have given up. A REQ is resent, as its answer may be
    /// lost.
    pub fn end_stale(&mut self, now: Instant, id: CommId) {
        match self.state(id) {
            State::RequestSent => self.resend(id),
            State::ReplyReceived => {
                self.push_event(id, Event::TimedOut);
                self.reject_reply_as_timed_out(now, id);
            }
            _ => _ = self.end_if_stale(now, Some(id)),
        }
    }

    /// Calls [`end_stale`](Self::end_stale) for each of a port's connections in the standard class
    /// version. It looks at every connection.
    pub fn end_standard_connections(&mut self, now: Instant, port: PortId) {
        let all = self.connections.iter();
        let wanted =
            all.filter(|(_, it)| it.link.port.id == port && it.class_version == CLASS_VERSION);
        let ids: Vec<_> = wanted.map(|(&id, _)| id).collect();
        for id in ids {
            self.end_stale(now, id);
        }
    }

    pub(crate) fn push_closed(&mut self, comm_ids: CommIds) {
        if let Some(closed_ids) = &mut self.closed_ids {
            closed_ids.push_back(comm_ids);
        }
    }

    pub(crate) fn comm_ids(&self, id: CommId) -> CommIds {
        let connection = &self.connections[&id];
        let theirs =
            connection.peer.map(|peer| (connection.link.origin(), peer.node_guid, peer.id));
        CommIds { ours: Some(id), theirs }
    }
}
