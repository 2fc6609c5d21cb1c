//! Sleeping on a completion queue, in a blocking call or in the program's event loop.
//!
//! Both follow the usual order of verbs: arm the queue, poll it once more, and only then sleep on
//! its `Bell`.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use ibcm_sys::Private;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::CompletionQueue;
use crate::{Error, Result};

impl<T> CompletionQueue<T> {
    /// Asks for one notification on the [`bell`](Self::bell), at the next new completion.
    /// Poll afterwards, as those that are queued already give none.
    ///
    /// # Errors
    ///
    /// [`Error::Device`] if an earlier poll of the device failed, or if the queue cannot be armed.
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&mut self) -> Result<()> {
        if let Some(cause) = self.failure.take() {
            return Err(Error::system("poll a completion queue", cause));
        }
        // An event loop only watches the descriptor, so we consume what made it readable.
        if self.epoll.get().is_some() {
            self.bell.wait(Some(Instant::now()))?;
            while self.bell.take_notification()? {}
        }
        self.bell.arm()
    }

    /// One descriptor for poll, epoll or mio, by edge or by level. It becomes readable at a
    /// notification or a ring. After the first call, [`arm`](Self::arm) consumes both.
    ///
    /// At the start, and whenever the descriptor is readable, call `arm`, then [`poll`](Self::poll)
    /// until that is empty, and then take each [`next_end`](Self::next_end).
    ///
    /// # Errors
    ///
    /// [`Error::OutOfDescriptors`] or [`Error::Device`] if the descriptor cannot be made.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        if let Some(epoll) = self.epoll.get() {
            return Ok(epoll.as_fd());
        }
        let failed = |cause| Error::system("make a completion queue's descriptor", cause);
        let epoll = Private::open(|| epoll::create(CreateFlags::CLOEXEC)).map_err(failed)?;
        for inner in [self.bell.channel(), self.bell.wakeup()?.as_fd()] {
            epoll::add(&epoll, inner, EventData::new_u64(0), EventFlags::IN).map_err(failed)?;
        }
        Ok(self.epoll.get_or_init(|| epoll).as_fd())
    }

    /// Sleeps until `poll` has a completion, and returns false if the timeout came first. It takes
    /// a `Duration`, or `None` for no limit. A ring of the bell is consumed, and does not end the
    /// wait.
    ///
    /// # Errors
    ///
    /// It fails as [`arm`](Self::arm) and [`Bell::wait`](crate::Bell::wait) do.
    #[doc(alias("rdma_get_send_comp", "rdma_get_recv_comp"))]
    pub fn wait(&mut self, timeout: impl Into<Option<Duration>>) -> Result<bool> {
        self.wait_until(timeout.into(), |queue| queue.find().is_some())
    }

    /// Sleeps as [`wait`](Self::wait) does, but also until [`next_end`](Self::next_end) has an end.
    ///
    /// # Errors
    ///
    /// It fails as [`wait`](Self::wait) does.
    pub fn wait_any(&mut self, timeout: impl Into<Option<Duration>>) -> Result<bool> {
        self.wait_until(timeout.into(), |queue| queue.find().is_some() || !queue.ends.is_empty())
    }

    fn wait_until(
        &mut self,
        timeout: Option<Duration>,
        is_ready: fn(&mut Self) -> bool,
    ) -> Result<bool> {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        while !is_ready(self) {
            self.arm()?;
            if is_ready(self) {
                break;
            }
            self.bell.wait(deadline)?;
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Ok(is_ready(self));
            }
        }
        Ok(true)
    }
}
