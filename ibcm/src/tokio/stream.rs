//! The async byte stream, for one reader and one writer. It connects here, and forwards its reads
//! and writes to the two `halves`.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::JoinHandle;

use super::driver::runtime_gone;
use super::halves::{self, OwnedReadHalf, OwnedWriteHalf};
use super::link::Link;
use super::pool::{self, DropOnWorker};
use super::support::connect;
use crate::connection::Shared;
use crate::stream::{Flow, after_greeting, client_options, prepare, require_greeting};
use crate::{Address, Options, Result, Stack, ToAddresses};

/// A reliable stream of bytes in both directions. Its peer may be a blocking [`crate::Stream`].
///
/// At least 256 KiB can be unread before a write waits. Small writes may be gathered, and then
/// leave with no further call.
///
/// Dropping it leaves a task that ends the writing half, and waits up to 5 s for that to reach the
/// peer, unless the thread is panicking. Before the runtime ends, [`close`](Self::close) it.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> std::io::Result<()> {
/// use ibcm::tokio::{Listener, Stream};
/// use tokio::io::{AsyncReadExt, AsyncWriteExt};
///
/// let (stack, options) = (ibcm::Stack::on("soft")?, ibcm::Options::new());
/// let listener = Listener::bind(&stack, "0.0.0.0:0").await?;
/// let address = listener.addresses().await?[0];
/// let (mut client, mut server) =
///     tokio::try_join!(Stream::connect(&stack, address, &options), listener.accept_stream())?;
///
/// client.write_all(b"hello").await?;
/// client.shutdown().await?;
/// let mut text = String::new();
/// server.read_to_string(&mut text).await?;
/// assert_eq!(text, "hello");
/// # Ok(())
/// # }
/// ```
///
/// # Errors
///
/// Each call fails as its counterpart on [`Stack`] or [`crate::Stream`] does, or [for want of a
/// runtime](crate::tokio#errors).
#[derive(Debug)]
pub struct Stream {
    reader: OwnedReadHalf,
    writer: OwnedWriteHalf,
    /// The task of a `close`, until its outcome is taken.
    closing: Option<JoinHandle<Result<()>>>,
}

impl Stream {
    /// Opens a byte stream as [`Stack::connect_stream`] does.
    pub async fn connect(stack: &Stack, peer: impl ToAddresses, options: &Options) -> Result<Self> {
        let connection = connect(stack, peer, &client_options(options)?, prepare).await?;
        Self::new(pool::run(|| require_greeting(connection.into_inner())).await?)
    }

    pub(super) fn new(connection: DropOnWorker<crate::Connection<Shared<Flow>>>) -> Result<Self> {
        connection.queues.change(Flow::gather_bursts);
        let (reader, writer) = halves::of(Link::start(connection)?)?;
        Ok(Self { reader, writer, closing: None })
    }

    /// Our address and port.
    pub fn local_address(&self) -> Address {
        self.reader.local_address()
    }

    /// The peer's address and port.
    pub fn peer_address(&self) -> Address {
        self.reader.peer_address()
    }

    /// The bytes of the peer's program from the handshake, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        after_greeting(self.reader.stream.link.connection.private_data()).unwrap_or_default()
    }

    /// Splits it into halves that can move to different tasks.
    pub fn into_split(self) -> (OwnedReadHalf, OwnedWriteHalf) {
        (self.reader, self.writer)
    }

    /// See [`OwnedReadHalf::set_read_timeout`].
    pub fn set_read_timeout(&mut self, timeout: Option<Duration>) {
        self.reader.set_read_timeout(timeout);
    }

    /// See [`OwnedWriteHalf::set_write_timeout`].
    pub fn set_write_timeout(&mut self, timeout: Option<Duration>) {
        self.writer.set_write_timeout(timeout);
    }

    /// See [`OwnedWriteHalf::set_flush_waits`].
    pub fn set_flush_waits(&mut self, waits: bool) {
        self.writer.set_flush_waits(waits);
    }

    /// Waits as a read does, and copies bytes that the next read gives again.
    pub async fn peek(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.reader.peek(into).await
    }

    /// Ends the writing half, and waits until the peer's application has read up to that end.
    pub async fn finish(&mut self) -> Result<()> {
        self.writer.finish().await
    }

    /// Closes the stream as dropping it does, and gives the outcome. Once begun, it goes on without
    /// its future.
    pub async fn close(&mut self) -> Result<()> {
        let closed = self.closing.get_or_insert_with(|| self.reader.stream.close()).await;
        self.closing = None;
        closed
            .unwrap_or_else(|_| Err(runtime_gone()))
            .map_err(|error| error.during("disconnect from", self.peer_address()))
    }

    /// Ends both halves at once. The peer gets an error in place of end of file.
    pub fn abort(&self) {
        self.writer.abort();
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.reader).poll_read(context, into)
    }
}

/// As for [`OwnedWriteHalf`].
impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.writer).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.writer).poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_shutdown(context)
    }
}
