//! Checks on a queue pair's peer from another thread than its owner's.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ibcm_mad::QpState;

use super::QpControl;
use super::send_queue::request;
use super::work_queue::Validated;
use crate::completion::{CqMonitor, PROBE};
use crate::{Bell, Error, Kind, Remote, Result};

/// Learns of a queue pair's first receive and first failure, and probes its peer.
pub struct Keepalive {
    pub(super) monitor: Arc<CqMonitor>,
    pub(super) control: QpControl,
    pub(super) bell: Bell,
}

impl Keepalive {
    /// Notes that the peer is known to be ready, so that the first receive is not reported.
    pub fn confirm(&self) {
        self.monitor.awaits_receive.store(false, Relaxed);
    }

    /// Posts an RDMA write of no bytes, unless the last one is still on its way or has failed.
    /// The owner of the queues never sees it.
    pub fn probe(&self) -> Result<()> {
        if self.control.highest_state() < QpState::ReadyToSend.into() {
            return Ok(());
        }
        let empty = Validated { id: PROBE, segment_count: 0, length: 0 };
        let write = [request(empty, Kind::Write, Remote::default(), 0)];
        let backend = self.control.device().backend();
        // SAFETY: we keep the queue pair alive, and the request names no memory.
        let post = || unsafe { backend.post_send(self.control.handle(), &write) };
        self.monitor
            .probe(&self.bell, || post().map_err(|refused| refused.cause))
            .map_err(|cause| Error::system("probe the peer", cause))
    }
}

impl fmt::Debug for Keepalive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Keepalive").field(&self.control).finish()
    }
}
