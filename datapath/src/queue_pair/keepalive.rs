//! Lets the connection manager watch a queue pair that the program posts to and polls.
//!
//! It learns of the first receive and the first failure through a `QpWatch`. It finds a dead peer
//! by a *probe*, an RDMA write of no bytes, whose completion `CqMonitor` collects even if the
//! program does not poll.

use std::sync::Arc;
use std::{fmt, io};

use ibcm_mad::QpState;

use super::QpControl;
use crate::backend::{RequestList, SendRequest, opcode};
use crate::completion::{PROBE, QpWatch, QueueEvent};
use crate::engine::blank_request;
use crate::{Error, Result, Sign};

/// Learns of a queue pair's first receive and first failure, and probes its peer.
pub struct Keepalive {
    control: QpControl,
    watch: Arc<QpWatch>,
    can_probe: bool,
}

impl QpControl {
    /// Registers `report`, which the thread that polls will call. It returns `None` unless this is
    /// the control of a [`QueuePair`](crate::QueuePair) that nobody watches yet.
    #[doc(hidden)]
    #[inline(never)]
    pub fn watch(&self, report: impl Fn(Sign) + Send + Sync + 'static) -> Option<Keepalive> {
        let (watch, can_probe) = self.cq_link()?.watch.clone()?;
        watch.report_to(Box::new(report)).then(|| Keepalive {
            control: self.clone(),
            watch,
            can_probe,
        })
    }
}

impl Keepalive {
    /// Notes that the peer is known to be ready, so that the first receive is not reported.
    pub fn confirm(&self) {
        self.watch.ignore_first_receive();
    }

    /// Tells the completion queue that the connection has ended, and wakes its sleeper.
    #[doc(hidden)]
    pub fn report_end(&self, cause: Option<io::Error>) {
        self.control.notify(|cq_index| QueueEvent::Ended(cq_index, cause));
    }

    /// Posts a probe: an RDMA write of no bytes, which the owner of the queues never sees. It posts
    /// nothing if a request has been polled since the last call, if the last probe is outstanding
    /// or has failed, or if the queue pair has not reached RTS or has no slot for probes.
    ///
    /// # Errors
    ///
    /// [`Error::Device`] if the device cannot be polled, or refuses the post. A probe that the peer
    /// does not answer is reported later, as [`Sign::Failed`].
    pub fn probe(&self) -> Result<()> {
        let (Self { control, watch, .. }, was_idle) = (self, self.watch.was_idle());
        let Some(bell) = control.bell().filter(|_| self.can_probe) else { return Ok(()) };
        // `was_idle` has asked to hear of the next success. The fast path of polling does not
        // report successes, so the owner's next poll must take the slow one.
        bell.monitor().announce();
        if !was_idle || control.highest_state() < QpState::ReadyToSend.into() {
            return Ok(());
        }
        let failed = |cause| Error::system("probe the peer", cause);
        if let Some(status) = bell.monitor().collect(bell, control.number()).map_err(failed)? {
            bell.monitor().end_probe(watch, status);
        }
        if !bell.monitor().begin_probe(watch) {
            return Ok(());
        }
        let write = SendRequest { id: PROBE, opcode: opcode::WRITE, ..blank_request() };
        // SAFETY: we keep the queue pair alive, and the request is alone and names no memory.
        unsafe { control.device().backend().post_send(control.handle(), RequestList::new(&write)) }
            .map_err(|refused| failed(refused.cause))
    }
}

impl fmt::Debug for Keepalive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Keepalive").field(&self.control).finish()
    }
}
