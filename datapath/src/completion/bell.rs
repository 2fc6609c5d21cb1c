//! Sleeping until a completion queue has something, without borrowing the `CompletionQueue`.
//!
//! A `Bell` owns the device's completion queue and channel, and an eventfd. The device wakes a
//! sleeper through the channel. Any thread wakes it through the eventfd, which is called *ringing*
//! the bell.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, fence};
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::Instant;

use ibcm_sys::Wakeup;
use rustix::event::PollFlags;
use rustix::io::Errno;

use super::monitor::{CqMonitor, DeviceQueue};
use crate::backend::{Handle, Object, WorkCompletion};
use crate::owned::Owned;
use crate::{Device, Error, Result};

/// A completion queue's completion channel (`ibv_comp_channel`), and a way to wake its sleeper.
///
/// To sleep safely: [`arm`](crate::CompletionQueue::arm) the queue, poll it until it is empty,
/// then [`wait`](Self::wait). A wake-up reaches one sleeper, and is kept until there is one.
/// A bell keeps the device's queue and both descriptors alive.
///
/// ```
/// # use ibcm_datapath::*;
/// # fn run(completions: &mut CompletionQueue<u32>) -> Result<()> {
/// let bell = completions.bell(); // another thread may ring a clone, to end this loop
/// loop {
///     completions.arm()?;
///     for done in completions.poll() {
///         println!("{}: {:?}", done.tag, done.status);
///     }
///     if bell.wait(None)? == Wake::Rung {
///         break;
///     }
/// }
/// # Ok(())
/// # }
/// ```
#[doc(alias(
    "ibv_comp_channel",
    "comp_channel",
    "ibv_create_comp_channel",
    "ibv_destroy_comp_channel"
))]
#[derive(Clone)]
pub struct Bell(Arc<Shared>);

struct Shared {
    /// The device's completion queue, which keeps its channel alive.
    queue: Owned<Owned<()>>,
    channel_fd: RawFd,
    wakeup: OnceLock<Wakeup>,
    /// Whether it was rung before the eventfd was made.
    wakeup_pending: AtomicBool,
    waker: OnceLock<Waker>,
    monitor: CqMonitor,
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

/// Takes a device's interrupt vectors in turn, so that no one core serves all queues. The first
/// vector depends on the process ID, as many processes have only one queue.
fn next_vector(device: &Device) -> u16 {
    static MADE: AtomicU32 = AtomicU32::new(0);
    match device.limits().completion_vectors {
        ..=1 => 0,
        count => {
            (MADE.fetch_add(1, Relaxed).wrapping_add(std::process::id()) % u32::from(count)) as u16
        }
    }
}

impl Bell {
    /// Makes the device's channel and queue, but no eventfd yet.
    pub(crate) fn new(device: &Device, entries: u32) -> Result<Self> {
        let max = device.limits().completions;
        Error::check_range("the size of a completion queue", entries.into(), 1, max)?;
        let failed = |cause| Error::system("make a completion queue", cause);
        let (channel, channel_fd) = device.backend().create_channel().map_err(failed)?;
        // SAFETY: both handles are new, and the queue keeps its channel alive.
        let queue = unsafe {
            let channel = Owned::new(device, Object::Channel, channel, ());
            let queue = device.backend().create_completion_queue(
                entries,
                channel.handle(),
                next_vector(device),
            );
            Owned::new(device, Object::CompletionQueue, queue.map_err(failed)?, channel)
        };
        let (wakeup, wakeup_pending, waker) = Default::default();
        let monitor = CqMonitor::new();
        Ok(Self(Arc::new(Shared { queue, channel_fd, wakeup, wakeup_pending, waker, monitor })))
    }

    /// Discards the queue's completions, notifications and rings, for its next user. It fails if
    /// the bell has a clone. The queue pair must be in RESET, so that nothing more completes.
    pub(crate) fn reset(&mut self) -> Option<()> {
        let shared = Arc::get_mut(&mut self.0)?;
        (shared.wakeup, shared.wakeup_pending, shared.waker) = Default::default();
        shared.monitor = CqMonitor::new();
        while self.poll(&mut [WorkCompletion::default(); 16]).ok()? > 0 {}
        while self.take_notification().ok()? {}
        Some(())
    }

    /// The eventfd that [`ring`](Self::ring) raises, which the first call makes.
    pub(super) fn wakeup(&self) -> Result<&Wakeup> {
        if let Some(wakeup) = self.0.wakeup.get() {
            return Ok(wakeup);
        }
        let made = Wakeup::new()
            .map_err(|cause| Error::system("make a completion queue's bell", cause))?;
        let wakeup = self.0.wakeup.get_or_init(|| made);
        self.raise_if_pending();
        Ok(wakeup)
    }

    /// Both the thread that rings and the one that makes the eventfd call this, so that at least
    /// one of them sees what the other has stored.
    fn raise_if_pending(&self) {
        fence(SeqCst);
        if self.0.wakeup.get().is_some() && self.0.wakeup_pending.swap(false, SeqCst) {
            self.ring();
        }
    }

    /// Sleeps until a notification or a ring, which it consumes, or until the deadline.
    /// With a deadline in the past it only looks.
    ///
    /// # Errors
    ///
    /// [`Error::Device`] if the channel cannot be read or the device has gone, and
    /// [`Error::OutOfDescriptors`] if the eventfd is still to be made and cannot be.
    pub fn wait(&self, deadline: Option<Instant>) -> Result<Wake> {
        let failed = |cause: Errno| Error::system("wait for a completion", cause);
        let wakeup = self.wakeup()?;
        let descriptors = [self.channel(), wakeup.as_fd()];
        loop {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let handle = self.0.queue.dependencies().handle();
            // SAFETY: we keep the channel alive.
            let [channel, wakeup_events] =
                match unsafe { self.device().backend().sleep(handle, descriptors, left) } {
                    Ok(events) => events,
                    Err(Errno::INTR) => continue,
                    Err(cause) => return Err(failed(cause)),
                };
            let notified = !channel.is_empty() && self.take_notification()?;
            // Both are consumed, so that an edge-triggered watcher misses neither.
            let rung = !wakeup_events.is_empty() && wakeup.take();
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

    #[inline(always)]
    pub(crate) fn monitor(&self) -> &CqMonitor {
        &self.0.monitor
    }

    pub(crate) fn arm(&self) -> Result<()> {
        // SAFETY: we keep the queue alive.
        unsafe { self.device().backend().arm(self.queue()) }
            .map_err(|cause| Error::system("arm a completion queue", cause))
    }

    /// Wakes the sleeper, or else the next one.
    pub fn ring(&self) {
        if let Some(waker) = self.0.waker.get() {
            waker.wake_by_ref();
        } else if let Some(wakeup) = self.0.wakeup.get() {
            wakeup.raise();
        } else {
            self.0.wakeup_pending.store(true, SeqCst);
            self.raise_if_pending();
        }
    }

    /// For poll or epoll: while either is readable, [`wait`](Self::wait) returns at once.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        // Only a queue with a lazy eventfd can lack the second, and its `wait` then says why.
        [self.channel(), self.wakeup().map_or(self.channel(), AsFd::as_fd)]
    }

    /// The device's channel, which is readable while a notification waits.
    pub fn channel(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the channel, which we keep alive.
        unsafe { BorrowedFd::borrow_raw(self.0.channel_fd) }
    }

    /// Consumes a notification (`ibv_get_cq_event`) without waiting, and returns whether there
    /// was one.
    ///
    /// # Errors
    ///
    /// [`Error::Device`] if the channel cannot be read.
    #[doc(alias("ibv_get_cq_event", "ibv_ack_cq_events"))]
    pub fn take_notification(&self) -> Result<bool> {
        // SAFETY: we keep the channel and its queue alive.
        unsafe { self.device().backend().take_notification(self.0.queue.dependencies().handle()) }
            .map(|queue| queue.is_some())
            .map_err(|cause| Error::system("wait for a completion", cause))
    }

    /// Makes later rings wake `waker` in place of a sleeping thread, for an async task that watches
    /// the [`channel`](Self::channel). Earlier rings are not repeated, so poll the queue
    /// afterwards. A bell keeps its first waker.
    pub fn watch(&self, waker: &Waker) {
        self.0.waker.get_or_init(|| waker.clone());
    }

    /// The device that its queue was made on.
    #[inline]
    pub fn device(&self) -> &Device {
        self.0.queue.device()
    }

    #[inline]
    pub(crate) fn queue(&self) -> Handle {
        self.0.queue.handle()
    }
}

impl DeviceQueue for Bell {
    fn poll(&self, into: &mut [WorkCompletion]) -> std::io::Result<usize> {
        // SAFETY: we keep the queue alive.
        unsafe { self.device().backend().poll(self.queue(), into) }
    }

    fn ring(&self) {
        Bell::ring(self);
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
