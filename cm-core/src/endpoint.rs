//! `Endpoint`: the tables of connections, and the queues of MADs and events that the owner drains.
//!
//! This file has the helpers that all transitions share, among them `set_state`. The transitions
//! themselves are in `calls`, `receive` and `timers`.

use std::collections::VecDeque;
use std::time::Instant;

use ibcm_mad::cm::{CmMad, Message, Reject};
use ibcm_mad::{CommId, QpAttributes, QpState};
use ibcm_sys::{Clock, TimerHeap};

use crate::closed::Closed;
use crate::conn_table::ConnTable;
use crate::connection::Connection;
use crate::free_list::FreeList;
use crate::loss::LossDetector;
use crate::peer_key::{PeerKey, PeerMap};
use crate::unanswered::Unanswered;
use crate::{
    Choices, ClosedRequests, CommIds, Counters, Event, Origin, State, Transmit, Via, WrongState,
};

/// All the connections of one process, on all of its ports, named by our comm IDs.
///
/// No operation looks at more than two connections, however many there are.
pub struct Endpoint {
    pub(crate) connections: ConnTable,
    pub(crate) free_list: FreeList<Unanswered>,
    pub(crate) clock: Clock,
    /// Finds a connection by the peer's comm ID or QPN, to detect repeats and stale connections
    /// (Linux: `cm_insert_remote_id`, `cm_insert_remote_qpn`).
    pub(crate) by_peer_key: PeerMap<CommId>,
    pub(crate) closed: ClosedRequests,
    pub(crate) loss: LossDetector,
    pub(crate) deadlines: TimerHeap<CommId>,
    /// Time-waits have a heap of their own, as they are many and need not be punctual.
    pub(crate) time_waits: TimerHeap<CommId>,
    pub(crate) choices: Box<dyn Choices>,
    pub(crate) counters: Counters,
    /// What `poll_closed` has yet to report. It is `None` unless a broker needs the reports.
    pub(crate) closed_ids: Option<VecDeque<CommIds>>,
    pub(crate) transmits: VecDeque<Transmit>,
    events: VecDeque<(CommId, Event)>,
}

impl Endpoint {
    /// An endpoint with no connections.
    pub fn new(choices: Box<dyn Choices>) -> Self {
        Self {
            connections: ConnTable::default(),
            free_list: FreeList::default(),
            clock: Clock::default(),
            by_peer_key: PeerMap::default(),
            closed: ClosedRequests::default(),
            loss: LossDetector::default(),
            deadlines: TimerHeap::default(),
            time_waits: TimerHeap::default(),
            choices,
            counters: Counters::default(),
            closed_ids: None,
            transmits: VecDeque::new(),
            events: VecDeque::new(),
        }
    }

    /// An independent copy of the endpoint, which takes its random numbers from `choices`.
    pub fn clone_with(&self, choices: Box<dyn Choices>) -> Self {
        Self {
            connections: self.connections.clone(),
            free_list: FreeList::default(),
            clock: self.clock,
            by_peer_key: self.by_peer_key.clone(),
            closed: self.closed.clone(),
            loss: self.loss.clone(),
            deadlines: self.deadlines.clone(),
            time_waits: self.time_waits.clone(),
            choices,
            counters: self.counters,
            closed_ids: self.closed_ids.clone(),
            transmits: self.transmits.clone(),
            events: self.events.clone(),
        }
    }

    /// The next MAD to send. Send them in this order.
    #[inline]
    pub fn poll_transmit(&mut self) -> Option<Transmit> {
        self.transmits.pop_front()
    }

    /// The next change in a connection.
    #[inline]
    pub fn poll_event(&mut self) -> Option<(CommId, Event)> {
        self.events.pop_front()
    }

    /// A connection's state. One that is not known is idle.
    pub fn state(&self, id: CommId) -> State {
        self.connections.get(&id).map_or(State::Idle, |connection| connection.state)
    }

    /// What moves a connection's queue pair to INIT, RTR or RTS. Apply INIT again before RTR:
    /// only then are the peer's rights known.
    pub fn qp_attributes(&self, id: CommId, state: QpState) -> Result<QpAttributes, WrongState> {
        let connection = self.connections.get(&id);
        connection
            .and_then(|connection| connection.qp_attributes(state))
            .ok_or(WrongState(self.state(id)))
    }

    /// How many connections are held, those in time-wait included.
    pub fn connection_count(&self) -> usize {
        self.connections.len()
    }

    /// What it has sent, received and dropped.
    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// The endpoint's source of random numbers, for the other protocols on its ports.
    pub fn choices(&mut self) -> &mut dyn Choices {
        &mut *self.choices
    }

    /// The connection of an ID that the caller has just found in the table.
    #[inline]
    pub(crate) fn connection(&mut self, id: CommId) -> &mut Connection {
        self.connections.get_mut(&id).expect("the connection was looked up")
    }

    #[inline]
    pub(crate) fn in_state(
        &mut self,
        id: CommId,
        wanted: State,
    ) -> Result<&mut Connection, WrongState> {
        match self.connections.get_mut(&id) {
            Some(connection) if connection.state == wanted => Ok(connection),
            other => Err(WrongState(other.map_or(State::Idle, |connection| connection.state))),
        }
    }

    pub(crate) fn insert(&mut self, connection: Box<Connection>) -> CommId {
        let id = self.connections.insert(connection, || self.choices.comm_id());
        self.index_peer_keys(id);
        id
    }

    pub(crate) fn index_peer_keys(&mut self, id: CommId) {
        self.connections[&id].for_each_peer_key(|key| _ = self.by_peer_key.insert(key, id));
    }

    #[inline(always)]
    pub(crate) fn transmit(
        &mut self,
        via: Via,
        (class_version, transaction_id): (u8, u64),
        message: Message,
    ) {
        self.counters.sent += 1;
        if let Message::Reject(reject) = &message {
            self.counters.rejects_sent.count(reject.reason);
        }
        let mad = CmMad { class_version, transaction_id, message };
        self.transmits.push_back(Transmit { via, mad });
    }

    /// Sends a message of the exchange under way.
    #[inline(always)]
    pub(crate) fn send(&mut self, id: CommId, message: Message) {
        let connection = self.connection(id);
        let (via, header) =
            (connection.link.via(), (connection.class_version, connection.transaction_id));
        self.transmit(via, header, message);
    }

    #[inline(always)]
    pub(crate) fn push_event(&mut self, id: CommId, event: Event) {
        if !self.connection(id).is_released() {
            self.events.push_back((id, event));
        }
    }

    /// The connection that has this key at the sender of a MAD.
    pub(crate) fn find_by_peer_key(
        &self,
        via: &Via,
        key: impl Fn(Origin) -> PeerKey,
    ) -> Option<CommId> {
        via.find_origin(|origin| self.by_peer_key.get(&key(origin)).copied())
    }

    pub(crate) fn remove_peer_keys(&mut self, id: CommId) {
        self.connections[&id].for_each_peer_key(|key| {
            // After a migration, a key may be another connection's.
            if let Some(other) = self.by_peer_key.remove(&key).filter(|&owner| owner != id) {
                self.by_peer_key.insert(key, other);
            }
        });
    }

    /// Ends a connection whose requester has stopped asking, or will once it gets `reject`. The
    /// passive side remembers the request, so that a late copy of the REQ is refused.
    pub(crate) fn close(&mut self, now: Instant, id: CommId, next: State, reject: Option<Reject>) {
        let connection = self.connection(id);
        if let Some(peer) = connection.peer.filter(|_| !connection.active) {
            let key = PeerKey::comm_id(connection.link.origin(), peer.node_guid, peer.id);
            let (qpn_and_psn, reject) = ((peer.qpn, peer.psn), reject.map(Box::new));
            self.closed.insert(key, Closed { at: self.clock.read(now), qpn_and_psn, reject });
        }
        self.set_state(now, id, next);
    }

    /// The one place where a state changes. It stops the old state's timer and resends, starts
    /// time-wait if need be, and frees a released connection that has become idle.
    pub(crate) fn set_state(&mut self, now: Instant, id: CommId, state: State) {
        let connection = self.connections.get_mut(&id).expect("the connection was looked up");
        let was_over = matches!(connection.state, State::TimeWait | State::Idle);
        match std::mem::replace(&mut connection.state, state) {
            State::TimeWait => self.time_waits.stop(&mut connection.deadline),
            _ => self.deadlines.stop(&mut connection.deadline),
        }
        if let Some(unanswered) = connection.unanswered.take() {
            if let Some(early_resend) = &unanswered.early_resend {
                self.loss.remove(&early_resend.message, None, &mut *self.choices);
            }
            self.free_list.put(unanswered);
        }
        let released = connection.is_released();
        if state == State::TimeWait {
            let end = self.clock.read(now) + connection.time_wait();
            self.time_waits.set(&mut connection.deadline, Some(end), id);
        }
        if matches!(state, State::TimeWait | State::Idle) && !was_over {
            if self.closed_ids.is_some() {
                self.push_closed(self.comm_ids(id));
            }
            self.remove_peer_keys(id);
        }
        if state == State::Idle && released {
            self.connections.remove(&id);
        }
    }
}
