//! Creates and destroys event channels, and reads and acknowledges their events. Programs expect a
//! wait to behave like a system call: it obeys `O_NONBLOCK`, signals and thread cancellation. So a
//! long wait happens on the channel's descriptor, outside `entry::enter`.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::Duration;

use ibcm_sys::BlockedSignals;

use crate::abi::{CmEvent, EventChannel};
use crate::channel::Channel;
use crate::entry::{enter, errno, given, status};
use crate::error::{Error, Result, require};
use crate::event::acknowledge;
use crate::identifier::identifiers;
use crate::ready::{await_readable, test_cancel};

unsafe extern "C-unwind" {
    fn pause() -> c_int;
}

/// How long a reader first waits on the ports themselves, which saves a thread switch for each MAD.
/// That wait cannot be cancelled, or restarted after a signal, so it defers both and must be short.
const DIRECT_WAIT: Duration = Duration::from_millis(20);

/// What a reader does next.
#[derive(Clone, Copy)]
enum Next {
    Return(*mut CmEvent),
    WaitOn(c_int),
    /// The channel has been destroyed. As on Linux, only a signal ends the wait.
    Sleep,
}

impl Channel {
    /// Wakes another waiter if an event remains. The descriptor's byte wakes only one thread, so
    /// each thread that leaves has to wake the next.
    fn wake_next_waiter(&self) {
        if self.waiters.load(SeqCst) > 0 {
            self.events.while_readable(|| self.ready.make_edge());
        }
    }

    fn try_next(&self, is_first: bool) -> Result<Next> {
        let take = |timeout| {
            let taken = self.library.require_own().and_then(|()| self.take_event(timeout));
            let taken = if taken.is_err() && self.library.is_other_thread_exiting() {
                None
            } else {
                taken?
            };
            self.wake_next_waiter();
            Ok::<_, Error>(taken.map(Next::Return))
        };
        if let Some(event) = take(Duration::ZERO)? {
            return Ok(event);
        }
        let blocks = self.ready.blocks()?;
        self.is_blocked_on.store(blocks, SeqCst);
        if !blocks {
            return Err(Error::new(libc::EAGAIN, "no event has come"));
        }
        if is_first && !self.library.threads.would_divert_signals() {
            let signals = BlockedSignals::new();
            if let Some(event) = take(DIRECT_WAIT)? {
                return Ok(event);
            }
            if signals.would_interrupt() {
                return Err(Error::new(libc::EINTR, "no event has come"));
            }
        }
        self.waiters.fetch_add(1, SeqCst);
        Ok(Next::WaitOn(self.public.fd))
    }

    /// Waits for the next event of a program's channel. On a failure it sets `errno` and returns
    /// `None`.
    ///
    /// Another thread may destroy the channel meanwhile. A reader has only a weak reference while
    /// it waits, so that one which is cancelled keeps no descriptor open.
    pub unsafe fn next_event(
        given: *const EventChannel,
        name: &'static str,
    ) -> Option<*mut CmEvent> {
        // A busy channel may never get to its wait.
        test_cancel();
        // SAFETY: it points into an `Arc`, whose memory is still there. The clone is our own
        // reference.
        let channel = ManuallyDrop::new(unsafe { Weak::from_raw(given.cast::<Self>()) });
        let channel = ManuallyDrop::new(Weak::clone(&channel));

        let (mut is_counted, mut failure) = (false, None);
        let event = loop {
            let next = enter(name, || {
                let alive = channel.upgrade();
                let alive = alive.as_deref().map(Self::latest);
                if is_counted && let Some(alive) = alive {
                    alive.waiters.fetch_sub(1, SeqCst);
                }
                // If the channel is gone, any failure but `EINTR` came from closing its descriptor.
                match failure.filter(|&errno| errno == libc::EINTR || alive.is_some()) {
                    Some(errno) => Err(Error::new(errno, "no event has come")),
                    None => alive.map_or(Ok(Next::Sleep), |it| it.try_next(!is_counted)),
                }
            });
            let has_failed = match next {
                None => break None,
                Some(Next::Return(event)) => break Some(event),
                Some(Next::WaitOn(fd)) => await_readable(fd).is_err(),
                // SAFETY: it takes nothing.
                Some(Next::Sleep) => unsafe { pause() < 0 },
            };
            (is_counted, failure) = (true, has_failed.then(errno));
        };
        drop(ManuallyDrop::into_inner(channel));
        event
    }
}

export! { "1.0"
    fn rdma_create_event_channel() -> *const EventChannel {
        enter("rdma_create_event_channel", || Ok(Arc::into_raw(Channel::new()?).cast())).unwrap_or_default()
    }

    fn rdma_destroy_event_channel(channel: *const EventChannel) {
        enter("rdma_destroy_event_channel", || {
            // SAFETY: the program's promise. It gives up its reference.
            let channel = unsafe { given("the channel", channel).map(|_| Arc::from_raw(channel.cast::<Channel>())) }?;
            channel.keep_address();
            // The channel's IDs are destroyed with it, as in Linux's `ucma_close`.
            let latest = channel.latest();
            if (Arc::strong_count(&channel) > 1 || latest.predecessor.is_some()) && !latest.library.stack.is_inherited() {
                let all: Vec<_> = identifiers().lock().values().cloned().collect();
                all.iter().filter(|one| ptr::eq(&*one.channel(), latest)).for_each(|one| one.id.destroy());
            }
            Ok(())
        });
    }

    fn rdma_get_cm_event(channel: *const EventChannel, event: *mut *mut CmEvent) -> c_int {
        const NAME: &str = "rdma_get_cm_event";
        let checked = enter(NAME, || require(!channel.is_null() && !event.is_null(), "the channel or the event's address is null"));
        // SAFETY: the program's promise.
        let Some(taken) = checked.and_then(|()| unsafe { Channel::next_event(channel, NAME) }) else { return -1 };
        // SAFETY: it was checked.
        unsafe { event.write(taken) };
        0
    }

    fn rdma_ack_cm_event(event: *mut CmEvent) -> c_int {
        // SAFETY: the program's promise.
        status("rdma_ack_cm_event", || unsafe { given("the event", event).map(|_| acknowledge(event)) })
    }
}
