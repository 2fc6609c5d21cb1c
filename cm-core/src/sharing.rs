//! For an endpoint that shares its ports, whose broker keeps a record of each connection.

use std::time::Instant;

use ibcm_mad::CommId;

use crate::peer_key::PeerKey;
use crate::{CommIds, Endpoint, State};

impl Endpoint {
    /// Has [`poll_closed`](Self::poll_closed) report from now on.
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

    /// Ends a connection whose peer has offered its queue pair to another process.
    pub fn end_stale(&mut self, now: Instant, id: CommId) {
        self.end_if_stale(now, Some(id));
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
