//! Checks on a queue pair's peer from another thread than its owner's.

use std::fmt;
use std::sync::Arc;

use ibcm_mad::QpState;

use super::QpControl;
use super::send_queue::request;
use super::work_queue::Validated;
use crate::completion::{CqMonitor, PROBE, QpWatch};
use crate::{Error, Kind, Remote, Result, Sign};

/// Learns of a queue pair's first receive and first failure, and probes its peer.
pub struct Keepalive {
    control: QpControl,
    watch: Arc<QpWatch>,
    /// `None` if it has no slot for a probe.
    monitor: Option<Arc<CqMonitor>>,
}

impl QpControl {
    /// Has whichever thread polls call `report`. It gives nothing unless this is a
    /// [`QueuePair`](crate::QueuePair)'s that nobody watches yet.
    #[doc(hidden)]
    #[inline(never)]
    pub fn watch(&self, report: impl Fn(Sign) + Send + Sync + 'static) -> Option<Keepalive> {
        let (watch, monitor) = self.cq_link()?.watch.clone()?;
        watch.report_to(Box::new(report)).then(|| Keepalive {
            control: self.clone(),
            watch,
            monitor,
        })
    }
}

impl Keepalive {
    /// Notes that the peer is known to be ready, so that the first receive is not reported.
    pub fn confirm(&self) {
        self.watch.ignore_first_receive();
    }

    /// Posts an RDMA write of no bytes, unless a request has been polled since the last call, or
    /// the last write is still on its way or has failed. The owner of the queues never sees it.
    pub fn probe(&self) -> Result<()> {
        let (Self { control, watch, .. }, was_idle) = (self, self.watch.was_idle());
        let Some((monitor, bell)) = self.monitor.as_ref().zip(control.bell()) else {
            return Ok(());
        };
        if !was_idle || control.highest_state() < QpState::ReadyToSend.into() {
            return Ok(());
        }
        let failed = |cause| Error::system("probe the peer", cause);
        if let Some(status) = monitor.collect(bell, control.number()).map_err(failed)? {
            watch.end_probe(status);
        }
        if !watch.begin_probe() {
            return Ok(());
        }
        let empty = Validated { id: PROBE, segment_count: 0, length: 0 };
        let write = [request(empty, Kind::Write, Remote::default(), 0)];
        // SAFETY: we keep the queue pair alive, and the request names no memory.
        unsafe { control.device().backend().post_send(control.handle(), &write) }
            .map_err(|refused| failed(refused.cause))
    }
}

impl fmt::Debug for Keepalive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Keepalive").field(&self.control).finish()
    }
}
