//! Sleeping until a completion queue has something, without holding the queue.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::Instant;

use ibcm_process::Private;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;

use crate::owned::Owned;
use crate::seam::{Handle, Object};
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
    rings: Private<OwnedFd>,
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
    /// Makes the device's channel and queue.
    pub(super) fn new(device: &Device, entries: u32) -> Result<Self> {
        let failed = |cause| Error::system("make a completion queue", cause);
        let rings = Private::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))
            .map_err(|cause| failed(cause.into()))?;
        let (channel, notifications) = device.backend().create_channel().map_err(failed)?;
        // SAFETY: both handles are new, and the queue keeps its channel alive.
        let queue = unsafe {
            let channel = Owned::new(device, Object::Channel, channel, ());
            let queue = device.backend().create_completion_queue(entries, channel.handle());
            Owned::new(device, Object::CompletionQueue, queue.map_err(failed)?, channel)
        };
        Ok(Self(Arc::new(Shared { queue, notifications, rings })))
    }

    /// Sleeps until a notification or a ring, which it consumes, or until the deadline.
    /// With a deadline in the past it only looks.
    pub fn wait(&self, deadline: Option<Instant>) -> Result<Wake> {
        let failed = |cause| Error::system("wait for a completion", cause);
        loop {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let timeout = left.and_then(|left| Timespec::try_from(left).ok());
            let mut watched =
                self.descriptors().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            match poll(&mut watched, timeout.as_ref()) {
                Ok(0) => return Ok(Wake::TimedOut),
                Ok(_) => {}
                Err(Errno::INTR) => continue,
                Err(cause) => return Err(failed(cause.into())),
            }
            let [channel, rings] = watched.map(|watched| watched.revents());
            let channel_handle = self.0.queue.needs().handle();
            let notified = !channel.is_empty()
                // SAFETY: we keep the channel and its queue alive.
                && unsafe { self.device().backend().take_notification(channel_handle) }
                    .map_err(failed)?
                    .is_some();
            // Both are consumed, so that an edge-triggered watcher misses neither.
            let rung = !rings.is_empty() && rustix::io::read(&self.0.rings, &mut [0; 8]).is_ok();
            if notified || rung {
                return Ok(if notified { Wake::Notified } else { Wake::Rung });
            }
            if channel.intersects(PollFlags::ERR | PollFlags::HUP) {
                return Err(failed(Errno::NODEV.into()));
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
        let _full_means_rung = rustix::io::write(&self.0.rings, &1u64.to_ne_bytes());
    }

    /// For poll or epoll: while either is readable, [`wait`](Self::wait) returns at once.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        // SAFETY: the descriptor is open as long as the channel, which we keep alive.
        [unsafe { BorrowedFd::borrow_raw(self.0.notifications) }, self.0.rings.as_fd()]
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
        f.debug_tuple("Bell").field(&self.descriptors()).finish()
    }
}
