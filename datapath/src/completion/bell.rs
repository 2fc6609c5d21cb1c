//! Sleeping until a completion queue has something, without holding the queue.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::Instant;

use ibcm_sys::Private;
use rustix::event::{EventfdFlags, PollFlags, eventfd};
use rustix::io::Errno;

use crate::owned::Owned;
use crate::seam::{Handle, Object, WorkCompletion};
use crate::{Device, Error, Result};

/// A completion queue's channel, and a way to wake its sleeper by hand.
///
/// To sleep safely: [`arm`](crate::CompletionQueue::arm) the queue, poll it until it is empty,
/// then [`wait`](Self::wait). A wake-up reaches one sleeper, and is kept until there is one.
/// A bell keeps the device's queue and both descriptors alive.
#[derive(Clone)]
pub struct Bell(Arc<Shared>);

struct Shared {
    queue: Owned<Owned<()>>,
    notifications: RawFd,
    rings: OnceLock<Private<OwnedFd>>,
    /// A ring from before there was a descriptor for it.
    rung_early: AtomicBool,
    watcher: OnceLock<Waker>,
}

/// Why [`Bell::wait`] returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wake {
    /// The armed queue got a completion, and is armed no more.
    Notified,
    /// The bell was rung, by the program or by the end of a queue pair.
    Rung,
    /// The deadline came.
    TimedOut,
}

impl Bell {
    /// Makes the device's channel and queue, but no descriptor for rings yet.
    pub(crate) fn new(device: &Device, entries: u32) -> Result<Self> {
        let most = device.limits().completions;
        Error::check_range("the size of a completion queue", entries.into(), 1, most)?;
        let failed = |cause| Error::system("make a completion queue", cause);
        let (channel, notifications) = device.backend().create_channel().map_err(failed)?;
        // SAFETY: both handles are new, and the queue keeps its channel alive.
        let queue = unsafe {
            let channel = Owned::new(device, Object::Channel, channel, ());
            let queue = device.backend().create_completion_queue(entries, channel.handle());
            Owned::new(device, Object::CompletionQueue, queue.map_err(failed)?, channel)
        };
        let (rings, rung_early, watcher) = Default::default();
        Ok(Self(Arc::new(Shared { queue, notifications, rings, rung_early, watcher })))
    }

    /// Makes it as new, unless it has a clone. Nothing completes on its queue any more.
    pub(crate) fn renew(&mut self) -> Option<()> {
        let shared = Arc::get_mut(&mut self.0)?;
        (shared.rings, shared.rung_early, shared.watcher) = Default::default();
        let mut discarded = [WorkCompletion::default(); 16];
        // SAFETY: we keep the queue alive.
        while unsafe { self.device().backend().poll(self.queue(), &mut discarded) }.ok()? > 0 {}
        while self.take_notification().ok()? {}
        Some(())
    }

    /// The descriptor for rings, which the first call makes.
    pub(super) fn rings(&self) -> Result<BorrowedFd<'_>> {
        if let Some(rings) = self.0.rings.get() {
            return Ok(rings.as_fd());
        }
        let made = Private::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))
            .map_err(|cause| Error::system("make a completion queue's bell", cause))?;
        let rings = self.0.rings.get_or_init(|| made);
        self.pass_on_early_ring();
        Ok(rings.as_fd())
    }

    /// Both the ringer and the maker of the descriptor call it, and at least one sees the other.
    fn pass_on_early_ring(&self) {
        fence(SeqCst);
        if self.0.rings.get().is_some() && self.0.rung_early.swap(false, SeqCst) {
            self.ring();
        }
    }

    /// Sleeps until a notification or a ring, which it consumes, or until the deadline.
    /// With a deadline in the past it only looks.
    pub fn wait(&self, deadline: Option<Instant>) -> Result<Wake> {
        let failed = |cause: Errno| Error::system("wait for a completion", cause);
        let descriptors = [self.channel(), self.rings()?];
        loop {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let handle = self.0.queue.needs().handle();
            // SAFETY: we keep the channel alive.
            let [channel, rings] =
                match unsafe { self.device().backend().sleep(handle, descriptors, left) } {
                    Ok(events) => events,
                    Err(Errno::INTR) => continue,
                    Err(cause) => return Err(failed(cause)),
                };
            let notified = !channel.is_empty() && self.take_notification()?;
            // Both are consumed, so that an edge-triggered watcher misses neither.
            let rung = !rings.is_empty() && rustix::io::read(descriptors[1], &mut [0; 8]).is_ok();
            if notified || rung {
                return Ok(if notified { Wake::Notified } else { Wake::Rung });
            }
            if channel.intersects(PollFlags::ERR | PollFlags::HUP) {
                return Err(failed(Errno::NODEV));
            }
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Ok(Wake::TimedOut);
            }
        }
    }

    pub(crate) fn arm(&self) -> Result<()> {
        // SAFETY: we keep the queue alive.
        unsafe { self.device().backend().arm(self.queue()) }
            .map_err(|cause| Error::system("arm a completion queue", cause))
    }

    /// Wakes the sleeper, or else the next one.
    pub fn ring(&self) {
        if let Some(watcher) = self.0.watcher.get() {
            watcher.wake_by_ref();
        } else if let Some(rings) = self.0.rings.get() {
            let _full_means_rung = rustix::io::write(rings, &1u64.to_ne_bytes());
        } else {
            self.0.rung_early.store(true, SeqCst);
            self.pass_on_early_ring();
        }
    }

    /// For poll or epoll: while either is readable, [`wait`](Self::wait) returns at once.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        // Only a frugal queue can lack the second, and its `wait` then says why.
        [self.channel(), self.rings().unwrap_or(self.channel())]
    }

    /// The device's channel, which is readable while a notification waits.
    pub fn channel(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the channel, which we keep alive.
        unsafe { BorrowedFd::borrow_raw(self.0.notifications) }
    }

    /// Consumes a notification without waiting, and returns whether there was one.
    pub fn take_notification(&self) -> Result<bool> {
        // SAFETY: we keep the channel and its queue alive.
        unsafe { self.device().backend().take_notification(self.0.queue.needs().handle()) }
            .map(|queue| queue.is_some())
            .map_err(|cause| Error::system("wait for a completion", cause))
    }

    /// For a task that watches the [`channel`](Self::channel): later rings wake `waker`, and no
    /// sleeper. Look afterwards for what earlier ones announced. A bell keeps its first waker.
    pub fn watch(&self, waker: &Waker) {
        self.0.watcher.get_or_init(|| waker.clone());
    }

    #[inline]
    pub(crate) fn device(&self) -> &Device {
        self.0.queue.device()
    }

    #[inline]
    pub(crate) fn queue(&self) -> Handle {
        self.0.queue.handle()
    }
}

impl PartialEq for Bell {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Bell {}

impl fmt::Debug for Bell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Bell").field(&self.channel()).finish()
    }
}
