//! Sleeping on a completion queue in the task that polls it. `Queues` and `CompletionQueue` use
//! this in place of a driver task.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker, ready};

use ibcm_datapath::{Bell, CompletionQueue};
use ibcm_sys::Mutex;
use tokio::io::unix::AsyncFd;
use tokio::task::coop;

use super::busy_polling::{BusyPolling, poll_again};
use super::driver::take_notifications;
use super::pool::DropOnWorker;
use super::support::watch;
use crate::Result;

#[derive(Debug)]
pub(super) struct Notifications {
    // This field is dropped first, so that tokio stops watching the descriptor before it is closed.
    channel: AsyncFd<RawFd>,
    bell: DropOnWorker<Bell>,
    sleeper: Arc<Sleeper>,
    is_armed: bool,
    polling: BusyPolling,
    /// Whether anything was found since the queue was last empty.
    has_found: bool,
}

/// Passes a wake-up on to the task that polled last. A bell keeps its first waker, but the queue
/// may move from task to task.
#[derive(Debug, Default)]
struct Sleeper(Mutex<Option<Waker>>);

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        let waker = self.0.lock().take();
        waker.into_iter().for_each(Waker::wake);
    }
}

impl Notifications {
    pub fn new(bell: Bell) -> Result<Self> {
        let (bell, sleeper) = (DropOnWorker::new(bell), Arc::<Sleeper>::default());
        bell.watch(&sleeper.clone().into());
        let (channel, polling) = (watch(bell.channel())?, BusyPolling::new(&bell));
        Ok(Self { channel, bell, sleeper, is_armed: false, polling, has_found: false })
    }

    pub fn bell(&self) -> Bell {
        self.bell.clone()
    }

    /// Gives what `take` finds in the queue, or has the task woken when it may find something.
    /// A queue that is never empty still lets other tasks run.
    pub fn poll<T, R>(
        &mut self,
        context: &mut Context<'_>,
        queue: &mut CompletionQueue<T>,
        mut take: impl FnMut(&mut CompletionQueue<T>) -> Option<R>,
    ) -> Poll<Result<R>> {
        let budget = ready!(coop::poll_proceed(context));
        let mut found = take(queue);
        if found.is_none() && self.polling.goes_on(std::mem::take(&mut self.has_found)) {
            poll_again(context);
        } else if found.is_none() {
            let _earlier = self.sleeper.0.lock().replace(context.waker().clone());
            if take_notifications(&self.channel, &self.bell, context)? || !self.is_armed {
                queue.arm()?;
                self.is_armed = true;
            }
            found = take(queue);
        }
        self.has_found |= found.is_some();
        found.inspect(|_| budget.made_progress()).map(Ok).map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for Notifications {
    fn drop(&mut self) {
        let _task = self.sleeper.0.lock().take();
    }
}
