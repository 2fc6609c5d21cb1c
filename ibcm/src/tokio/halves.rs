//! The half of an async byte stream that reads, and the half that writes. They implement
//! `AsyncRead` and `AsyncWrite`, and `Stream` is only the pair of them.

use std::fmt;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::runtime::Handle;
use tokio::task::{JoinHandle, coop};
use tokio::time::Sleep;

use super::driver::Driven;
use super::flow::{Waiter, close};
use super::link::Running;
use super::support::runtime;
use crate::stream::Flow;
use crate::{Address, Error, Result};

/// The half of a [`Stream`](super::Stream) that reads. The stream closes once both halves are
/// dropped.
#[derive(Debug)]
pub struct OwnedReadHalf {
    pub(super) stream: Arc<Both>,
    timeout: Timeout,
}

/// The half of a [`Stream`](super::Stream) that writes. Dropping it ends the writing half without
/// waiting, or in a panic aborts the stream.
#[derive(Debug)]
pub struct OwnedWriteHalf {
    stream: Arc<Both>,
    timeout: Timeout,
    flush_waits: bool,
}

/// What the halves share.
pub(super) struct Both {
    pub link: Running<Flow>,
    runtime: Handle,
    is_closing: AtomicBool,
    /// Whether the latest poll of a flush had to wait.
    is_flushing: AtomicBool,
}

pub(super) fn of(link: Running<Flow>) -> Result<(OwnedReadHalf, OwnedWriteHalf)> {
    let stream = Arc::new(Both {
        link,
        runtime: runtime()?,
        is_closing: false.into(),
        is_flushing: false.into(),
    });
    let reader = OwnedReadHalf { stream: stream.clone(), timeout: Timeout::default() };
    Ok((reader, OwnedWriteHalf { stream, timeout: Timeout::default(), flush_waits: true }))
}

impl Both {
    pub fn close(&self) -> JoinHandle<Result<()>> {
        self.is_closing.store(true, Relaxed);
        self.runtime.spawn(close(self.link.clone()))
    }
}

impl Drop for Both {
    fn drop(&mut self) {
        if !*self.is_closing.get_mut() && self.link.connection.is_open() {
            self.close();
        }
    }
}

impl fmt::Debug for Both {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.link.connection.fmt(f)
    }
}

#[derive(Debug, Default)]
struct Timeout {
    limit: Option<Duration>,
    timer: Option<Pin<Box<Sleep>>>,
}

impl Timeout {
    /// Polls one step of a half. A stream that is always ready still lets its driver run.
    fn poll<R>(
        &mut self,
        (stream, step): (&Both, &'static str),
        context: &mut Context<'_>,
        poll: impl FnOnce(&Running<Flow>, &Context<'_>) -> Poll<Result<R>>,
    ) -> Poll<Result<R>> {
        let budget = ready!(coop::poll_proceed(context));
        let outcome = match (poll(&stream.link, context), self.limit) {
            (Poll::Ready(outcome), _) => outcome,
            (Poll::Pending, None) => return Poll::Pending,
            (Poll::Pending, Some(limit)) => {
                let _runtime = stream.runtime.enter();
                let timer = self.timer.get_or_insert_with(|| Box::pin(tokio::time::sleep(limit)));
                ready!(timer.as_mut().poll(context));
                Err(Error::late().during(step, stream.link.connection.peer_address()))
            }
        };
        self.timer = None;
        budget.made_progress();
        Poll::Ready(outcome)
    }
}

impl OwnedReadHalf {
    /// Our address and port.
    pub fn local_address(&self) -> Address {
        self.stream.link.connection.local_address()
    }

    /// The peer's address and port.
    pub fn peer_address(&self) -> Address {
        self.stream.link.connection.peer_address()
    }

    /// How long reads and peeks may wait with nothing coming, before one fails as timed out. The
    /// time runs on while their futures are dropped and made again. At first there is no limit.
    pub fn set_read_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = Timeout { limit: timeout, timer: None };
    }

    /// Waits and fails as a read does, and copies bytes that the next read gives again.
    pub async fn peek(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let mut into = ReadBuf::new(into);
        poll_fn(|context| self.poll_receive(context, &mut into, true)).await
    }

    fn poll_receive(
        &mut self,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
        peeks: bool,
    ) -> Poll<io::Result<usize>> {
        let read = self.timeout.poll((&self.stream, "read from"), context, |link, context| {
            link.poll(Waiter::Reader, context, |flow, queue_pair, can_send| {
                flow.read(
                    (into.remaining(), peeks),
                    |bytes| into.put_slice(bytes),
                    queue_pair,
                    can_send,
                )
            })
        });
        // A task that polls its read first must see its flush finish before the end of file that
        // came after it. hyper would otherwise report a response as cut short.
        if matches!(read, Poll::Ready(Ok(0))) && self.stream.is_flushing.swap(false, Relaxed) {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        read.map_err(Into::into)
    }
}

impl AsyncRead for OwnedReadHalf {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_receive(context, into, false).map_ok(drop)
    }
}

impl OwnedWriteHalf {
    /// How long writes, flushes, `shutdown` and `finish` may wait with none of them finishing,
    /// before one fails as timed out. The time runs on while their futures are dropped and made
    /// again. At first there is no limit.
    pub fn set_write_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = Timeout { limit: timeout, timer: None };
    }

    /// Whether a flush waits until the peer's device has all that was written, as it does at first.
    ///
    /// With false it returns at once, as TCP's does, which saves a round trip for each message of a
    /// codec that flushes each. The data leaves all the same, but no kernel sends it for a process
    /// that has exited: only `shutdown`, `finish` and `close` then say that it has arrived.
    pub fn set_flush_waits(&mut self, waits: bool) {
        self.flush_waits = waits;
    }

    /// Ends the writing half, and waits until the peer's application has read up to that end.
    ///
    /// It fails as [`crate::Stream::finish`] does.
    pub async fn finish(&mut self) -> Result<()> {
        let is_read = |flow: &mut Flow| {
            flow.reach_end();
            flow.peer_has_read_all()
        };
        poll_fn(|context| self.poll(context, |link, it| link.poll_end(Waiter::Writer, it, is_read)))
            .await
    }

    /// Ends both halves at once. The peer gets an error in place of end of file.
    pub fn abort(&self) {
        self.stream.link.queues.change(Flow::abort);
        self.stream.link.handle().disconnect();
    }

    fn poll<R>(
        &mut self,
        context: &mut Context<'_>,
        poll: impl FnOnce(&Running<Flow>, &Context<'_>) -> Poll<Result<R>>,
    ) -> Poll<Result<R>> {
        self.timeout.poll((&self.stream, "write to"), context, poll)
    }
}

impl AsyncWrite for OwnedWriteHalf {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = self.poll(context, |link, context| {
            link.poll(Waiter::Writer, context, |flow, queue_pair, can_send| {
                flow.write(parts, queue_pair, can_send)
            })
        });
        written.map_err(Into::into)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// Waits until the peer's device has all that was written: see
    /// [`set_flush_waits`](Self::set_flush_waits).
    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.flush_waits {
            return Poll::Ready(Ok(()));
        }
        let flushed = self.poll(context, |link, it| link.poll(Waiter::Writer, it, Flow::flush));
        self.stream.is_flushing.store(flushed.is_pending(), Relaxed);
        flushed.map_err(Into::into)
    }

    /// Ends the writing half, and waits until the peer's device has all that was written and the
    /// end of file. Reading goes on. A peer that has closed the stream needs no end of file.
    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let has_ended = |flow: &mut Flow| flow.has_delivered_end();
        let ended = self.poll(context, |link, it| link.poll_end(Waiter::Writer, it, has_ended));
        ended.map(|outcome| Ok(self.stream.link.queues.excuse(outcome)?))
    }
}

impl Drop for OwnedWriteHalf {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return self.abort();
        }
        self.stream.link.queues.change(Flow::end);
        self.stream.link.bell().ring();
    }
}
