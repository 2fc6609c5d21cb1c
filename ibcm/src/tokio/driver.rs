//! The task that polls one completion queue, whatever becomes of the futures that wait on it. Each
//! connection that copies, each stream and each datagram socket has one.

use std::future::poll_fn;
use std::ops::Deref;
use std::os::fd::RawFd;
use std::pin::{Pin, pin};
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Context, Poll};
use std::time::Instant;

use ibcm_datapath::Bell;
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tokio::time::Sleep;

use super::busy_polling::{BusyPolling, poll_again};
use super::pool::DropOnWorker;
use super::support::{runtime, watch};
use crate::deadline::Deadline;
use crate::{Error, ErrorKind, PortError, Result};

/// Queues, and those who wait on them.
pub(super) trait Driven: Send + Sync + Sized + 'static {
    fn bell(&self) -> &Bell;

    /// Arms the queue if asked to, polls it, and wakes whom that concerns. Gives whether anything
    /// had completed, and the time at which it needs another turn even if nothing happens.
    fn turn(this: &Arc<Driver<Self>>, arm: bool) -> Result<(bool, Deadline)>;

    /// Wakes all who wait, as there will be no more turns.
    fn halt(this: &Arc<Driver<Self>>, cause: Error);
}

/// Queues with a task. It ends when they are dropped.
pub(super) struct Driver<T: Driven> {
    // This field is dropped first, so that tokio stops watching the descriptor before it is closed.
    channel: AsyncFd<RawFd>,
    task: OnceLock<AbortHandle>,
    halted: OnceLock<Error>,
    queues: DropOnWorker<T>,
}

impl<T: Driven> Driver<T> {
    pub fn start(queues: DropOnWorker<T>) -> Result<Arc<Self>> {
        let channel = watch(queues.bell().channel())?;
        let this =
            Arc::new(Self { channel, task: OnceLock::new(), halted: OnceLock::new(), queues });
        let (driver, polling) = (Arc::downgrade(&this), BusyPolling::new(this.bell()));
        let mut task = Task { driver, is_armed: false, polling, is_polling: false, timer: None };
        let spawned = runtime()?.spawn(poll_fn(move |context| task.poll(context)));
        this.task.get_or_init(|| spawned.abort_handle());
        Ok(this)
    }

    pub fn require_running(&self) -> Result<()> {
        self.halted.get().cloned().map_or(Ok(()), Err)
    }

    fn halt(self: &Arc<Self>, cause: Error) {
        if self.halted.set(cause.clone()).is_ok() {
            T::halt(self, cause);
        }
    }
}

impl<T: Driven> Deref for Driver<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.queues
    }
}

impl<T: Driven> Drop for Driver<T> {
    fn drop(&mut self) {
        if let Some(task) = self.task.get() {
            task.abort();
        }
    }
}

struct Task<T: Driven> {
    driver: Weak<Driver<T>>,
    is_armed: bool,
    polling: BusyPolling,
    is_polling: bool,
    timer: Option<(Instant, Pin<Box<Sleep>>)>,
}

impl<T: Driven> Task<T> {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<()> {
        let Some(driver) = self.driver.upgrade() else { return Poll::Ready(()) };
        match self.turn(&driver, context) {
            Ok(()) => return Poll::Pending,
            Err(cause) => driver.halt(cause),
        }
        Poll::Ready(())
    }

    fn turn(&mut self, driver: &Arc<Driver<T>>, context: &mut Context<'_>) -> Result<()> {
        driver.bell().watch(context.waker());
        self.is_armed &= !take_notifications(&driver.channel, driver.bell(), context)?;
        let arm = !self.is_polling && !std::mem::replace(&mut self.is_armed, true);
        let (has_completed, deadline) = T::turn(driver, arm)?;
        self.is_polling = self.polling.goes_on(has_completed);
        if self.is_polling || !self.is_armed {
            poll_again(context);
            return Ok(());
        }
        if self.timer.as_ref().map(|(at, _)| *at) != deadline.0 {
            self.timer = deadline.0.map(|at| (at, Box::pin(tokio::time::sleep(deadline.left()))));
        }
        if self.timer.as_mut().is_some_and(|(_, timer)| timer.as_mut().poll(context).is_ready()) {
            self.timer = None;
            context.waker().wake_by_ref();
        }
        Ok(())
    }
}

impl<T: Driven> Drop for Task<T> {
    fn drop(&mut self) {
        if let Some(driver) = self.driver.upgrade() {
            driver.halt(runtime_gone());
        }
    }
}

/// Consumes a channel's notifications, and has the task woken by the next. Returns whether there
/// were any, so that the queue must be armed again.
pub(super) fn take_notifications(
    channel: &AsyncFd<RawFd>,
    bell: &Bell,
    context: &mut Context<'_>,
) -> Result<bool> {
    let mut any = false;
    while let Poll::Ready(readiness) = channel.poll_read_ready(context) {
        let mut readiness = readiness.map_err(|_| runtime_gone())?;
        if readiness.ready().is_read_closed() {
            return Err(PortError::DeviceRemoved.into());
        }
        readiness.clear_ready();
        while bell.take_notification()? {
            any = true;
        }
    }
    Ok(any)
}

pub(super) fn runtime_gone() -> Error {
    Error::new(ErrorKind::Stopped, "the tokio runtime that it was made in has shut down")
}

/// Calls `attempt` at once and after each notification, until it gives something.
pub(super) async fn until<R>(
    changed: &Notify,
    mut attempt: impl FnMut() -> Result<Option<R>>,
) -> Result<R> {
    loop {
        if let Some(result) = attempt()? {
            return Ok(result);
        }
        let mut notified = pin!(changed.notified());
        notified.as_mut().enable();
        if let Some(result) = attempt()? {
            return Ok(result);
        }
        notified.await;
    }
}
