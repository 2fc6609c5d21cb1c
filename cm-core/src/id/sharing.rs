//! The manager's calls for a process whose ports belong to the broker.
//!
//! Each forwards to the `Endpoint`, and then queues the events that result for the IDs.

use std::time::Instant;

use crate::{CommIds, PortId};
use ibcm_mad::CommId;

use crate::id::{IdKey, Manager};

impl<F, T: Default, C: Default> Manager<F, T, C> {
    /// Turns on the reports of [`poll_closed`](Self::poll_closed).
    pub fn report_closed(&mut self) {
        self.endpoint.report_closed();
    }

    /// The next connection or request that is over. Drain the MADs first.
    pub fn poll_closed(&mut self) -> Option<CommIds> {
        self.endpoint.poll_closed()
    }

    /// Reports an ending for these comm IDs, unless they are those of an open connection.
    pub fn report_if_ended(&mut self, comm_ids: CommIds) {
        self.endpoint.report_if_ended(comm_ids);
    }

    /// Ends a connection that its peer may have given up.
    pub fn end_stale(&mut self, now: Instant, connection: CommId) {
        self.endpoint.end_stale(now, connection);
        self.follow_connections(now);
    }

    /// Ends an ID's connection as a DREQ would, because the peer has died without sending one.
    pub fn on_peer_death(&mut self, now: Instant, key: IdKey) {
        if let Some(connection) = self.id(key).ok().and_then(|id| id.connection) {
            self.endpoint.on_peer_death(now, connection);
            self.follow_connections(now);
        }
    }

    /// Does what [`end_stale`](Self::end_stale) does to a port's connections in the standard class
    /// version.
    pub fn end_standard_connections(&mut self, now: Instant, port: PortId) {
        self.endpoint.end_standard_connections(now, port);
        self.follow_connections(now);
    }
}
