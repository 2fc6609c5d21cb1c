//! For an endpoint that shares its ports, whose broker keeps a record of each connection.

use std::time::Instant;

use ibcm_mad::{CommId, Guid};

use crate::names::PeerName;
use crate::{Endpoint, Incoming, Origin, State};

/// A connection or request, by as much of its two names as is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct CommIds {
    /// Our comm ID. A request that was never admitted has none.
    pub ours: Option<CommId>,
    /// Where the peer is, its node's GUID and its comm ID.
    pub theirs: Option<(Origin, Guid, CommId)>,
}

impl Endpoint {
    /// Has [`poll_ending`](Self::poll_ending) report from now on.
    pub fn report_endings(&mut self) {
        self.endings.get_or_insert_default();
    }

    /// The next connection or request that is over. Drain the MADs first.
    pub fn poll_ending(&mut self) -> Option<CommIds> {
        self.endings.as_mut()?.pop_front()
    }

    /// Reports an ending for these names, unless they are those of an open connection.
    pub fn report_if_ended(&mut self, names: CommIds) {
        let theirs = names.theirs.map(|(at, guid, id)| PeerName::id(at, guid, id));
        let id = names.ours.or_else(|| self.by_peer_name.get(&theirs?).copied());
        if id.is_none_or(|id| matches!(self.state(id), State::TimeWait | State::Idle)) {
            self.note_ending(|_| names);
        }
    }

    /// Ends a connection whose peer has offered its queue pair to another process.
    pub fn end_stale(&mut self, now: Instant, id: CommId) {
        self.end_if_stale(now, Some(id));
    }

    pub(crate) fn note_ending(&mut self, names: impl FnOnce(&Self) -> CommIds) {
        if self.endings.is_some() {
            let names = names(self);
            self.endings.iter_mut().for_each(|endings| endings.push_back(names));
        }
    }

    pub(crate) fn names(&self, id: CommId) -> CommIds {
        let connection = &self.connections[&id];
        let theirs =
            connection.peer.map(|peer| (connection.link.origin(), peer.node_guid, peer.id));
        CommIds { ours: Some(id), theirs }
    }
}

impl Incoming {
    pub(crate) fn names(&self) -> CommIds {
        let theirs = (self.via.origin(), self.request.node_guid, self.request.sender);
        CommIds { ours: None, theirs: Some(theirs) }
    }
}
