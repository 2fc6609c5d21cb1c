//! Answering a client's request from a task. Each answer moves the blocking `Request` to a worker,
//! as making queues and moving them to RTS is slow.

use std::fmt;

use ibcm_datapath::QpControl;

use super::calls::Calls;
use super::pool::{self, DropOnWorker, Job};
use super::support::runtime;
use super::{Connection, Queues, Stream};
use crate::connection::Shared;
use crate::{Address, ConnParams, Domain, Options, Path, Pending, QueueSizes, Result};

/// A peer's request. Dropping it refuses it, and dropping the future that accepts it ends the
/// connection.
///
/// # Errors
///
/// Each call fails as its counterpart on [`crate::Request`] does, or [for want of a
/// runtime](crate::tokio#errors).
pub struct Request(pub(super) DropOnWorker<crate::Request>);

pub(super) fn accept_calls(
    mut request: crate::Request,
) -> Result<crate::Connection<Shared<Calls>>> {
    let calls = Calls::open(&mut request.handshake).map_err(|error| request.failed(error))?;
    Pending::new(request, calls).accept_unconfirmed()
}

impl Request {
    /// The client's address and port.
    pub fn peer_address(&self) -> Address {
        self.0.peer_address()
    }

    /// The address and port that it asked for.
    pub fn local_address(&self) -> Address {
        self.0.local_address()
    }

    /// The client's bytes, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        self.0.private_data()
    }

    /// If the client asks for a byte stream: its program's 42 bytes, padded with zeros.
    pub fn stream_private_data(&self) -> Option<&[u8]> {
        self.0.stream_private_data()
    }

    /// The path back to the client.
    pub fn path(&self) -> Path {
        self.0.path()
    }

    /// Answers with these options in place of the listener's.
    pub fn options(mut self, options: &Options) -> Result<Self> {
        self.0.handshake.set_options(options).map(|()| self)
    }

    /// The client's parameters, such as its queue pair number and read depths.
    pub fn terms(&self) -> &ConnParams {
        self.0.terms()
    }

    /// The connection's own domain, as [`crate::Request::domain`] gives it.
    pub fn domain(&self) -> &Domain {
        self.0.domain()
    }

    /// Accepts, with the listener's options. It does not wait for the client to confirm: the
    /// connection's first call does.
    #[doc(alias = "rdma_accept")]
    pub async fn accept(self) -> Result<Connection> {
        runtime()?;
        Connection::new(self.answer(accept_calls).await?)
    }

    /// Accepts with other options, such as private data for this client.
    pub async fn accept_with(self, options: &Options) -> Result<Connection> {
        self.options(options)?.accept().await
    }

    /// Accepts a request for a byte stream, or refuses any other with
    /// [`Protocol`](crate::ErrorKind::Protocol).
    pub async fn accept_stream(self) -> Result<Stream> {
        runtime()?;
        Stream::new(self.answer(crate::Request::accept_flow).await?)
    }

    /// Makes queues for your own buffers, as [`crate::Request::prepare`] does.
    pub async fn prepare<T: Send + 'static>(
        self,
        sizes: &QueueSizes,
    ) -> Result<Pending<Self, Queues<T>>> {
        let sizes = *sizes;
        Queues::watch(self.answer(move |request| request.prepare(&sizes)).await?, Self)
    }

    /// Takes a new queue pair of your own making, and moves it to INIT. Post receives, then accept.
    pub async fn adopt(self, queue_pair: QpControl) -> Result<Pending<Self, ()>> {
        let request = self.answer(move |request| Ok(request.adopt(queue_pair)?.side)).await?;
        Ok(Pending::new(Self(request), ()))
    }

    /// Refuses, with at most 148 bytes for the client's application.
    #[doc(alias = "rdma_reject")]
    pub async fn reject(self, private_data: &[u8]) -> Result<()> {
        let bytes = private_data.to_vec();
        self.answer(move |request| request.reject(&bytes)).await.map(DropOnWorker::into_inner)
    }

    pub(super) fn answer<T: Send + 'static>(
        self,
        answer: impl FnOnce(crate::Request) -> Result<T> + Send + 'static,
    ) -> Job<T> {
        pool::run(move || answer(self.0.into_inner()))
    }
}

impl<Q> Pending<Request, Q> {
    /// The bytes for the client's application, at most 196, in place of the options'.
    pub fn private_data(mut self, bytes: &[u8]) -> Self {
        self.side.0.handshake.options.private_data = bytes.to_vec();
        self
    }

    /// Accepts, and waits for the client to confirm.
    ///
    /// It fails as [`accept_unconfirmed`](Self::accept_unconfirmed) and
    /// [`Connection::wait_confirmed`] do.
    pub async fn accept(self) -> Result<Connection<Q>> {
        let connection = self.accept_unconfirmed().await?;
        connection.wait_confirmed().await?;
        Ok(connection)
    }

    /// Accepts, and does not wait for the client. Until a message has come or
    /// [`Connection::wait_confirmed`] has returned, what is sent to it may cost an ACK timeout.
    ///
    /// It fails with [`Closed`](crate::ErrorKind::Closed) if the client has given up, and with
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the private data or a read depth is past
    /// its limit.
    pub async fn accept_unconfirmed(self) -> Result<Connection<Q>> {
        let accept =
            |request: crate::Request| Ok(Pending::new(request, ()).accept_unconfirmed()?.control);
        Ok(Connection::with_queues(self.side.answer(accept).await?, self.queues))
    }

    /// Refuses after all, with at most 148 bytes for the client's application.
    ///
    /// It fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if there are more.
    pub async fn reject(self, private_data: &[u8]) -> Result<()> {
        self.side.reject(private_data).await
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Request({} to {})", self.peer_address(), self.local_address())
    }
}
