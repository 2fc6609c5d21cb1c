//! Waiting for an ID or a channel. Each is a poll with a waker, so threads and tasks share it.

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use ibcm_cm_core::id::{ChannelKey, IdKey};

use super::entry::RawEvent;
use super::state::{Core, Due};
use super::step::Runtime;
use crate::deadline::Deadline;
use crate::{Error, Result};

impl Runtime {
    /// Runs one of the stack's own futures on this thread.
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        self.block(Deadline::NEVER, |waker, _| {
            future.as_mut().poll(&mut Context::from_waker(waker))
        })
    }

    /// Calls `check` now and after each change of an ID, until it gives something. It gives `None`
    /// at the deadline, which only one future of an ID may have at a time.
    pub async fn until<T>(
        &self,
        key: IdKey,
        deadline: Deadline,
        mut check: impl FnMut(&mut Core) -> Option<T>,
    ) -> Result<Option<T>> {
        let mut unset = deadline.0;
        poll_fn(|context| {
            let mut core = self.lock();
            core.require_running()?;
            let found = check(&mut core);
            let has_fired = deadline.0 != unset && core.entry(key)?.timer.is_none();
            if found.is_some() || has_fired {
                core.set_timer(Due::Timeout(key), None);
                return Poll::Ready(Ok(found));
            }
            core.register(key, context.waker())?;
            if let Some(at) = unset.take() {
                let reading = core.ids.clock().read(at);
                core.set_timer(Due::Timeout(key), Some(reading));
                // Usually the alarm is set for a resend, which is sooner.
                if core.alarm.is_none_or(|alarm| reading < alarm) {
                    drop(core);
                    self.quick_step(|_, _| ());
                }
            }
            Poll::Pending
        })
        .await
    }

    /// Blocks until `check` gives something, the deadline comes or the ID is destroyed.
    pub fn wait_for<T>(
        &self,
        key: IdKey,
        deadline: Deadline,
        mut check: impl FnMut(&mut Core) -> Option<T>,
    ) -> Option<T> {
        self.block(deadline, |waker, is_late| {
            let mut core = self.lock();
            let found = check(&mut core);
            if found.is_none() && !is_late && core.register(key, waker).is_ok() {
                return Poll::Pending;
            }
            if let Ok(entry) = core.entry(key) {
                entry.wakers.retain(|known| !known.will_wake(waker));
            }
            Poll::Ready(found)
        })
    }

    /// Blocks until it has a channel's next event, or until the deadline.
    pub fn take_event(
        &self,
        channel: ChannelKey,
        deadline: Deadline,
    ) -> Result<Option<(IdKey, RawEvent)>> {
        let mut has_slept = false;
        self.block(deadline, |waker, is_late| {
            let mut core = self.lock();
            let is_stopped = core.is_stopped;
            let (unread, readers) = core.ids.channel(channel).ok_or_else(Error::stopped)?;
            if std::mem::replace(&mut has_slept, true) {
                match readers.blocked.iter().position(|known| known.will_wake(waker)) {
                    Some(index) => drop(readers.blocked.remove(index)),
                    None => readers.woken -= 1,
                }
            }
            if unread == 0 && !is_late && !is_stopped {
                readers.blocked.push_back(waker.clone());
                return Poll::Pending;
            }
            core.require_running()?;
            let event = core.ids.take_event(channel);
            self.notify(core);
            Poll::Ready(Ok(event))
        })
    }

    /// Ready while an event waits on a channel, or once the stack has stopped. It wakes only the
    /// latest caller.
    #[cfg_attr(not(feature = "tokio"), expect(dead_code, reason = "only tasks watch a channel"))]
    pub fn poll_readable(&self, channel: ChannelKey, waker: &Waker) -> Poll<()> {
        let mut core = self.lock();
        match core.require_running().ok().and(core.ids.channel(channel)) {
            Some((0, readers)) => {
                // The last share of a task may drop an ID, which takes the lock.
                let former = readers.watcher.replace(waker.clone());
                drop(core);
                drop(former);
                Poll::Pending
            }
            _ => Poll::Ready(()),
        }
    }
}
