//! The byte stream, for one reader and one writer.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::{fmt, io};

use ibcm_datapath::QueuePair;
use ibcm_sys::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use super::driver::{Driven, Driver, runtime_gone};
use super::link::{AsyncProtocol, Link, Running};
use super::pool::{self, DropOnWorker};
use super::support::{connect, runtime, within};
use crate::connection::{Shared, View};
use crate::deadline::Deadline;
use crate::stream::{Flow, LINGER, cut_short, prepare, require_hello};
use crate::{Address, Error, Options, Result, Stack, ToAddresses};

/// A reliable stream of bytes in both directions. Its peer may be a blocking [`crate::Stream`].
///
/// At least 256 KiB can be unread before a write waits. Small writes may be gathered, and then leave
/// with no further call.
///
/// Dropping it leaves a task that ends the writing half, and waits up to 5 s for that to reach the
/// peer, unless the thread is panicking. Before the runtime ends, [`close`](Self::close) it.
pub struct Stream {
    link: Running<Flow>,
    runtime: Handle,
    /// The task of a `close`, until its outcome is taken.
    closing: Option<JoinHandle<Result<()>>>,
}

#[derive(Clone, Copy)]
enum Waiter {
    Reader,
    Writer,
    Closer,
}

impl AsyncProtocol for Flow {
    /// One for each [`Waiter`].
    type Waiters = Mutex<[Option<Waker>; 3]>;

    fn advance(link: &Running<Self>, view: View<'_, Self>, woken: &mut Vec<Waker>) -> Result<()> {
        woken.extend(std::mem::take(&mut *link.waiters.lock()).into_iter().flatten());
        view.protocol.with_control(view.queue_pair, view.can_send, Flow::send_gathered)
    }

    fn wake_all(link: &Link<Self>) {
        let wakers = std::mem::take(&mut *link.waiters.lock());
        wakers.into_iter().flatten().for_each(Waker::wake);
    }
}

impl Driver<Link<Flow>> {
    fn poll<R>(
        &self,
        waiter: Waiter,
        context: &Context<'_>,
        attempt: impl FnOnce(&mut Flow, &mut QueuePair<()>, bool) -> Result<Option<R>>,
    ) -> Poll<Result<R>> {
        let outcome = self.attempt(|view| {
            let result = view.protocol.with_control(view.queue_pair, view.can_send, attempt)?;
            if result.is_none() {
                self.waiters.lock()[waiter as usize] = Some(context.waker().clone());
            }
            Ok(result)
        });
        let step = ["read from", "write to", "write to"][waiter as usize];
        let outcome =
            outcome.map_err(|error| cut_short(error, step, self.connection.peer_address()));
        outcome.transpose().map_or(Poll::Pending, Poll::Ready)
    }

    /// Ends the writing half, and waits for a condition.
    fn poll_end(
        &self,
        waiter: Waiter,
        context: &Context<'_>,
        reached: fn(&mut Flow) -> bool,
    ) -> Poll<Result<()>> {
        self.connection.queues.change(Flow::end);
        self.poll(waiter, context, |flow, _, _| Ok(reached(flow).then_some(())))
    }
}

async fn close(link: Running<Flow>) -> Result<()> {
    let settled = poll_fn(|context| {
        link.poll_end(Waiter::Closer, context, |flow| {
            flow.reach_end();
            flow.is_settled()
        })
    });
    let settled = within(Deadline::after(LINGER), settled).await;
    link.disconnect_and_wait().await?;
    settled?.ok_or_else(Error::late)?
}

impl Stream {
    /// Opens a byte stream as [`Stack::connect_stream`] does.
    pub async fn connect(stack: &Stack, peer: impl ToAddresses, options: &Options) -> Result<Self> {
        let connection = connect(stack, peer, options, prepare).await?;
        Self::new(pool::run(|| require_hello(connection.into_inner())).await?)
    }

    pub(super) fn new(connection: DropOnWorker<crate::Connection<Shared<Flow>>>) -> Result<Self> {
        Ok(Self { link: Link::start(connection)?, runtime: runtime()?, closing: None })
    }

    /// Our address and port.
    pub fn local_address(&self) -> Address {
        self.link.connection.local_address()
    }

    /// The peer's address and port.
    pub fn peer_address(&self) -> Address {
        self.link.connection.peer_address()
    }

    /// Ends the writing half, and waits until the peer's application has read up to that end.
    pub async fn finish(&mut self) -> Result<()> {
        poll_fn(|context| {
            self.link.poll_end(Waiter::Writer, context, |flow| {
                flow.reach_end();
                flow.peer_has_read_all()
            })
        })
        .await
    }

    /// What dropping it does, but with the outcome. Once begun, it goes on without its future.
    pub async fn close(&mut self) -> Result<()> {
        let start = || self.runtime.spawn(close(self.link.clone()));
        let closed = self.closing.get_or_insert_with(start).await;
        self.closing = None;
        closed
            .unwrap_or_else(|_| Err(runtime_gone()))
            .map_err(|error| error.during("disconnect from", self.peer_address()))
    }

    /// Ends both halves at once. The peer gets an error in place of end of file.
    pub fn abort(&self) {
        self.link.disconnect();
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // No more can be unread, and a larger buffer would be zeroed in vain.
        let room = into.initialize_unfilled_to(into.remaining().min(Flow::MAX_UNREAD));
        let read = self.link.poll(Waiter::Reader, context, |flow, queue_pair, can_send| {
            flow.read(room, queue_pair, can_send)
        });
        into.advance(ready!(read)?);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if bytes.is_empty() {
            return Poll::Ready(Ok(0));
        }
        let written = self.link.poll(Waiter::Writer, context, |flow, queue_pair, can_send| {
            let had_gathered = flow.has_gathered();
            let written = flow.write(bytes, queue_pair, can_send)?;
            if flow.has_gathered() && !had_gathered {
                // The driver sends it, once this task has let it run.
                self.link.bell().ring();
            }
            Ok(written)
        });
        written.map_err(Into::into)
    }

    /// Waits until the peer's device has all that was written.
    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = self.link.poll(Waiter::Writer, context, Flow::flush);
        flushed.map_err(Into::into)
    }

    /// Ends the writing half, and waits until the peer's device has all that was written and the
    /// end of file. Reading goes on.
    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let ended = self.link.poll_end(Waiter::Writer, context, |flow| flow.has_delivered_end());
        ended.map_err(Into::into)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if !std::thread::panicking() && self.closing.is_none() && self.link.connection.is_open() {
            self.runtime.spawn(close(self.link.clone()));
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.link.connection).finish()
    }
}
