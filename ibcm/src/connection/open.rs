//! An open connection, whatever its queues.

use std::fmt;
use std::time::Duration;

use ibcm_mad::{Path, QpAttributes};

use super::control::Control;
use super::messages::Messages;
use crate::deadline::Deadline;
use crate::runtime::{ConnState, End};
use crate::{Address, ConnParams, Domain, Error, Paths, Result};

/// An open reliable connection. Apart from its keepalive, an empty RDMA write, it puts nothing of
/// its own on the wire, so it can speak any protocol.
///
/// `Q` says how data moves: by copy ([`Messages`]), in your own buffers ([`Queues`](crate::Queues)), or through
/// queues that you hold yourself (`()`).
///
/// When the peer disconnects, the stack confirms and flushes the queues by itself. Dropping the
/// connection does the same from this side, and never waits.
pub struct Connection<Q = Messages> {
    // It is dropped first, so that the peer is told before the queues are torn down.
    pub(crate) control: Control,
    pub(crate) queues: Q,
}

impl<Q> Connection<Q> {
    /// Our address and port.
    pub fn local_address(&self) -> Address {
        self.control.local
    }

    /// The peer's address and port.
    pub fn peer_address(&self) -> Address {
        self.control.peer
    }

    /// The peer's bytes from the handshake. No length travels, so they are padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.control.params.private_data
    }

    /// All that the peer brought to the handshake.
    pub fn terms(&self) -> &ConnParams {
        &self.control.params
    }

    /// The path to the peer, with the MTU that both ends use.
    pub fn path(&self) -> Path {
        self.control.id.runtime().follow_migration(self.control.id.key());
        self.control.id.path().unwrap_or(self.control.path)
    }

    /// The path to fail over to, if there is one.
    pub fn alternate_path(&self) -> Option<Path> {
        self.control.id.runtime().follow_migration(self.control.id.key());
        self.control.id.alternate_path()
    }

    /// Gives both ends a path to fail over to, within the options' timeout. Whatever the outcome,
    /// the connection stays open. Linux never answers: give it one by [`Route::set_paths`](crate::Route::set_paths).
    pub fn load_alternate(&self, paths: impl Into<Paths>) -> Result<()> {
        self.wait_confirmed()?;
        self.control
            .load_alternate(paths.into())
            .map_err(|error| error.during("load a path to", self.control.peer))
    }

    /// Moves to the alternate path now, as the device would on a fault. The peer's device follows.
    pub fn migrate(&self) -> Result<()> {
        self.control
            .id
            .migrate_path()
            .map_err(|error| error.during("migrate the path to", self.control.peer))
    }

    /// The domain whose buffers it takes, and whose exposed memory the peer can reach.
    pub fn domain(&self) -> &Domain {
        self.control.queue_pair.domain()
    }

    /// The queue pair's attributes, as the device has them now.
    pub fn qp_attributes(&self) -> Result<QpAttributes> {
        Ok(self.control.queue_pair.query()?)
    }

    /// Whether neither end has ended it.
    pub fn is_open(&self) -> bool {
        !self.control.state.has_ended()
    }

    /// Why it has ended, if that was by a failure. The first cause stands.
    pub fn failure(&self) -> Option<Error> {
        match self.control.state.end()? {
            End::Orderly => None,
            End::Failed(cause) => Some(cause.during("connection with", self.control.peer)),
        }
    }

    /// Waits until it has ended, without reading from it. Gives the cause of a failure, `Ok` if
    /// either end closed it, and [`TimedOut`](crate::ErrorKind::TimedOut) while it is still open.
    pub fn wait_ended(&self, timeout: Duration) -> Result<()> {
        if !self.control.wait(Deadline::after(timeout), ConnState::has_ended) {
            return Err(Error::late().during("wait for", self.control.peer));
        }
        self.failure().map_or(Ok(()), Err)
    }

    /// Waits until the client has confirmed our acceptance, within the options' timeout.
    pub fn wait_confirmed(&self) -> Result<()> {
        self.control
            .wait_confirmed()
            .map_err(|error| error.during("accept from", self.control.peer))
    }

    /// Ends it, without waiting. Operations under way are flushed, on any thread; messages that
    /// have arrived can still be read.
    pub fn disconnect(&self) {
        self.control.disconnect();
    }

    /// Waits until both ends agree that it is over, whichever ended it. Returns whether they do.
    pub fn wait_closed(&self, timeout: Duration) -> bool {
        self.control.wait(Deadline::after(timeout), ConnState::is_closed)
    }

    /// Ends it, and waits for the peer to confirm, within the options' timeout.
    pub fn close(self) -> Result<()> {
        self.disconnect();
        self.wait_closed(self.control.timeout)
            .then_some(())
            .ok_or_else(|| Error::late().during("disconnect from", self.control.peer))
    }
}

impl<Q> fmt::Debug for Connection<Q> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Connection({} to {})", self.control.local, self.control.peer)
    }
}
