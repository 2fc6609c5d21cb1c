//! An open connection, and the calls that it has whatever its queues. The calls that move data are
//! in `blocking` and `posting`.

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
/// `Q` says how data moves: by copy ([`Messages`]), in your own buffers
/// ([`Queues`](crate::Queues)), or through queues that you hold yourself (`()`).
///
/// When the peer disconnects, the stack confirms and flushes the queues by itself. Dropping the
/// connection does the same from this side, and never waits.
///
/// ```
/// # fn main() -> ibcm::Result<()> {
/// use ibcm::Access;
///
/// let network = ibcm::testing::Network::new(1);
/// let (one, other) = (network.add_node()?, network.add_node()?);
/// let (client, server) = network.connect(&one, &other, &ibcm::Options::new())?;
///
/// client.send(b"hello")?;
/// assert_eq!(server.recv()?.unwrap(), b"hello");
///
/// // A real server would send the address and key of its memory to the client.
/// let memory = server.domain().expose(4096, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
/// client.write(memory.remote(), b"by RDMA")?;
/// let mut bytes = [0; 7];
/// client.read(memory.remote(), &mut bytes)?;
/// assert_eq!(&bytes, b"by RDMA");
///
/// client.close()?;
/// assert_eq!(server.recv()?, None);
/// # Ok(())
/// # }
/// ```
#[doc(alias = "rdma_cm_id")]
pub struct Connection<Q = Messages> {
    // It is dropped first, so that the peer is told before the queues are torn down.
    pub(crate) control: Control,
    pub(crate) queues: Q,
}

impl<Q> Connection<Q> {
    /// Our address and port.
    #[doc(alias("rdma_get_local_addr", "rdma_get_src_port"))]
    pub fn local_address(&self) -> Address {
        self.control.local
    }

    /// The peer's address and port.
    #[doc(alias("rdma_get_peer_addr", "rdma_get_dst_port"))]
    pub fn peer_address(&self) -> Address {
        self.control.peer
    }

    /// The peer's bytes from the handshake. CM messages carry no length for them, so they are
    /// padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.control.params.private_data
    }

    /// The peer's parameters from the handshake, such as its queue pair number and read depths.
    #[doc(alias = "rdma_conn_param")]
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
    /// the connection stays open. Linux never answers: give it one by
    /// [`Route::set_paths`](crate::Route::set_paths).
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the path does not suit the connection,
    /// [`Rejected`](crate::ErrorKind::Rejected) if the peer refuses it, and
    /// [`TimedOut`](crate::ErrorKind::TimedOut) if the peer does not answer.
    #[doc(alias = "LAP")]
    pub fn load_alternate(&self, paths: impl Into<Paths>) -> Result<()> {
        self.wait_confirmed()?;
        self.control
            .load_alternate(paths.into())
            .map_err(|error| error.during("load a path to", self.control.peer))
    }

    /// Moves to the alternate path now, as the device would on a fault. The peer's device follows.
    ///
    /// It fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no alternate
    /// path.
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
    ///
    /// It fails only if the device refuses the query.
    #[doc(alias = "ibv_query_qp")]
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
    ///
    /// # Errors
    ///
    /// [`TimedOut`](crate::ErrorKind::TimedOut) if the client does not confirm, and the acceptance
    /// is then withdrawn. [`Rejected`](crate::ErrorKind::Rejected) if the client gives up.
    #[doc(alias = "RTU")]
    pub fn wait_confirmed(&self) -> Result<()> {
        self.control
            .wait_confirmed()
            .map_err(|error| error.during("accept from", self.control.peer))
    }

    /// Ends it, without waiting. Operations under way are flushed, on any thread; messages that
    /// have arrived can still be read.
    #[doc(alias = "rdma_disconnect")]
    pub fn disconnect(&self) {
        self.control.disconnect();
    }

    /// Waits until both ends agree that it is over, whichever ended it. Returns whether they do.
    pub fn wait_closed(&self, timeout: Duration) -> bool {
        self.control.wait(Deadline::after(timeout), ConnState::is_closed)
    }

    /// Ends it, and waits for the peer to confirm, within the options' timeout.
    ///
    /// It fails with [`TimedOut`](crate::ErrorKind::TimedOut) after that time. The connection has
    /// ended all the same.
    #[doc(alias = "rdma_disconnect")]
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
