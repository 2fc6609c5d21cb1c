//! What a broker needs to hear, and has to say.

use std::time::Instant;

use crate::{CommIds, PortId};
use ibcm_mad::CommId;

use crate::id::Manager;

impl<F, T: Default, C: Default> Manager<F, T, C> {
    /// Has [`poll_closed`](Self::poll_closed) report from now on.
    pub fn report_closed(&mut self) {
        self.endpoint.report_closed();
    }

    /// The next connection or request that is over. Drain the MADs first.
    pub fn poll_closed(&mut self) -> Option<CommIds> {
        self.endpoint.poll_closed()
    }

    /// Reports an ending for these names, unless they are those of an open connection.
    pub fn report_if_ended(&mut self, names: CommIds) {
        self.endpoint.report_if_ended(names);
    }

    /// Ends a connection that its peer may have given up.
    pub fn end_stale(&mut self, now: Instant, connection: CommId) {
        self.endpoint.end_stale(now, connection);
        self.follow_connections(now);
    }

    /// Does that to a port's connections in the standard class version.
    pub fn end_standard_connections(&mut self, now: Instant, port: PortId) {
        self.endpoint.end_standard_connections(now, port);
        self.follow_connections(now);
    }
}
