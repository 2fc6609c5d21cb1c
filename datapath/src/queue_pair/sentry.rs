//! Checks on a queue pair's peer from another thread than its owner's.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ibcm_mad::QpState;

use super::send_queue::request;
use super::work_queue::Admitted;
use super::{QpControl, QueuePair, QueueSizes};
use crate::completion::{PROBE, Watch};
use crate::{Bell, CompletionQueue, Domain, Error, Kind, Remote, Result, Sign};

/// Hears of a queue pair's first receive and first failure, and probes its peer.
pub struct Sentry {
    watch: Arc<Watch>,
    control: QpControl,
    bell: Bell,
}

impl<T: Send + 'static> QueuePair<T> {
    /// Like [`new`](Self::new), for a completion queue that serves it alone. `report` is called by
    /// whichever thread polls.
    ///
    /// Probes take a slot of their own in the send queue and one more entry of `completions`, and
    /// with them each fetch from the device takes a lock.
    pub fn with_sentry(
        domain: &Domain,
        completions: &mut CompletionQueue<T>,
        sizes: &QueueSizes,
        with_probes: bool,
        report: impl Fn(Sign) + Send + Sync + 'static,
    ) -> Result<(Self, Sentry)> {
        if !completions.is_unused() {
            return Err(Error::ForeignCompletionQueue);
        }
        let pair = Self::create(domain, completions, None, sizes, None, with_probes.into())?;
        let watch = Arc::new(Watch::new(with_probes, Box::new(report)));
        completions.set_watch(&watch);
        let sentry = Sentry { watch, control: pair.control(), bell: completions.bell() };
        Ok((pair, sentry))
    }
}

impl Sentry {
    /// The peer is known to be ready, so the first receive is no news.
    pub fn confirm(&self) {
        self.watch.awaits_receive.store(false, Relaxed);
    }

    /// Posts an RDMA write of no bytes, unless the last one is still on its way or has failed.
    /// The owner of the queues never sees it.
    pub fn probe(&self) -> Result<()> {
        if self.control.reached() < QpState::ReadyToSend.into() {
            return Ok(());
        }
        let empty = Admitted { id: PROBE, segment_count: 0, length: 0 };
        let write = [request(empty, Kind::Write, Remote::default(), 0)];
        let backend = self.control.device().backend();
        // SAFETY: we keep the queue pair alive, and the request names no memory.
        let post = || unsafe { backend.post_send(self.control.handle(), &write) };
        self.watch
            .probe(&self.bell, || post().map_err(|refused| refused.cause))
            .map_err(|cause| Error::system("probe the peer", cause))
    }
}

impl fmt::Debug for Sentry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sentry").field(&self.control).finish()
    }
}
