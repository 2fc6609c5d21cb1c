//! An eventfd that one thread makes readable for another. `Poller` ends its waits with one, and a
//! queue can offer one as its descriptor.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use crate::Private;
use rustix::event::{EventfdFlags, Timespec, eventfd};

/// A descriptor that is readable from [`raise`](Self::raise) to [`clear`](Self::clear).
#[derive(Debug)]
pub struct Wakeup(Private<OwnedFd>);

impl Wakeup {
    /// One that is not readable.
    pub fn new() -> io::Result<Self> {
        Ok(Self(Private::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))?))
    }

    /// Makes it readable.
    pub fn raise(&self) {
        // It fails only if the counter is full, and so raised.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Makes it not readable.
    pub fn clear(&self) {
        // It fails only if it is clear already.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }

    /// Makes it not readable, and returns whether it was readable.
    pub fn take(&self) -> bool {
        rustix::io::read(&self.0, &mut [0; 8]).is_ok()
    }
}

impl AsFd for Wakeup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The timeout of a system call that is to return by `deadline`.
pub fn time_until(deadline: Option<Instant>) -> Option<Timespec> {
    timespec(deadline?.saturating_duration_since(Instant::now()))
}

pub(crate) fn timespec(timeout: Duration) -> Option<Timespec> {
    // Older kernels take no more than 24 days; the caller simply waits again.
    timeout.min(Duration::from_secs(86_400)).try_into().ok()
}
