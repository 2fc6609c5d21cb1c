//! An open async connection, and the calls that it has whatever its queues. The calls that move
//! data are in `messages` and `queues`.

use std::fmt;

use super::calls::Calls;
use super::handle::Handle;
use super::link::Running;
use super::pool::DropOnWorker;
use crate::connection::Control;
use crate::deadline::Deadline;
use crate::runtime::ConnState;
use crate::{Address, ConnParams, Domain, Error, Result};

/// An open reliable connection. Its peer may be of any kind.
///
/// `Q` says how data moves: by copy ([`Messages`]), in your own buffers
/// ([`Queues`](super::Queues)), or through queues that you hold yourself (`()`).
///
/// Dropping the connection ends it, shortly afterwards. Before the process exits,
/// [`close`](Self::close) it.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> ibcm::Result<()> {
/// use ibcm::tokio::{Connection, Listener};
///
/// let stack = ibcm::Stack::on("soft")?;
/// let listener = Listener::bind(&stack, "0.0.0.0:0").await?;
/// let address = listener.addresses().await?[0];
/// let (client, server) =
///     tokio::try_join!(Connection::connect(&stack, address), listener.accept())?;
///
/// client.send(b"hello").await?;
/// assert_eq!(server.recv().await?.unwrap(), b"hello");
/// client.close().await?;
/// assert_eq!(server.recv().await?, None);
/// # Ok(())
/// # }
/// ```
///
/// # Errors
///
/// Each call fails as its counterpart on [`Stack`](crate::Stack) or [`crate::Connection`] does, or
/// [for want of a runtime](crate::tokio#errors).
pub struct Connection<Q = Messages> {
    pub(super) handle: Handle,
    pub(super) queues: Q,
}

/// The queues of a [`Connection`] that moves data by copy. Any number of tasks may share it.
///
/// Sends, writes, reads and atomic operations go in the order in which their futures are first
/// polled, up to [`send_depth`](crate::Options::send_depth) at once. One whose future is dropped
/// goes whole or not at all: see [`Connection::wait_settled`].
pub struct Messages(pub(super) Running<Calls>);

impl<Q> Connection<Q> {
    pub(super) fn with_queues(control: DropOnWorker<Control>, queues: Q) -> Self {
        let connection = crate::Connection { control: control.into_inner(), queues: () };
        Self { handle: Handle::new(connection.into()), queues }
    }

    /// Our address and port.
    pub fn local_address(&self) -> Address {
        self.handle.local_address()
    }

    /// The peer's address and port.
    pub fn peer_address(&self) -> Address {
        self.handle.peer_address()
    }

    /// The peer's bytes from the handshake, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        self.handle.private_data()
    }

    /// The peer's parameters from the handshake, such as its queue pair number and read depths.
    pub fn terms(&self) -> &ConnParams {
        self.handle.terms()
    }

    /// The domain whose exposed memory the peer can reach. See [`expose`](super::expose).
    pub fn domain(&self) -> &Domain {
        self.handle.domain()
    }

    /// Whether neither end has ended it.
    pub fn is_open(&self) -> bool {
        self.handle.is_open()
    }

    /// Waits until the client has confirmed our acceptance, within the options' timeout.
    pub async fn wait_confirmed(&self) -> Result<()> {
        let (handle, control) = (&self.handle, &self.handle.control);
        handle.wait(control.confirm_by, |state| state.is_confirmed() || state.has_ended()).await?;
        if control.state.is_confirmed() {
            return Ok(());
        }
        // The blocking call returns at once here, and withdraws the acceptance if the time is up.
        handle.run(crate::Connection::wait_confirmed).await
    }

    /// Ends it, without waiting. Calls under way fail; messages that have arrived can still be
    /// read.
    #[doc(alias = "rdma_disconnect")]
    pub fn disconnect(&self) {
        self.handle.disconnect();
    }

    /// Ends it, and waits for the peer to confirm, within the options' timeout.
    pub async fn close(&self) -> Result<()> {
        self.disconnect();
        let deadline = Deadline::after(self.handle.control.timeout);
        let closed = self.handle.wait(deadline, ConnState::is_closed).await;
        closed
            .and_then(|closed| closed.then_some(()).ok_or_else(Error::late))
            .map_err(|error| error.during("disconnect from", self.peer_address()))
    }

    /// Waits until it ends, and gives the cause. If either end closed it in order, that is of the
    /// kind [`Closed`](crate::ErrorKind::Closed).
    pub async fn closed(&self) -> Error {
        self.handle.ended().await.during("connection with", self.peer_address())
    }
}

impl<Q> fmt::Debug for Connection<Q> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.handle.fmt(f)
    }
}
