//! The RC queue pair: its send and receive queues, and its entry in a completion queue.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use ibcm_mad::Qpn;

use super::control::CqLink;
use super::receive::ReceiveQueue;
use super::send_queue::SendQueue;
use super::work_queue::WorkQueue;
use super::{Batch, QpControl, QueueSizes, ReceiveBatch, Refused, SharedReceiveQueue};
use crate::completion::{QpWatch, TrackedQp};
use crate::lending::Lender;
use crate::lock_free::ring;
use crate::owned::DropGuard;
use crate::{Buffers, CompletionQueue, Domain, Error, Result};

/// The posting side of an RC queue pair (`ibv_qp`).
/// It may live on another thread than its completion queue.
///
/// It takes receives from INIT on, and other requests from RTS on; in ERR they are flushed.
/// A request keeps its place in the queue until its completion has been polled.
///
/// Dropping it moves it to ERR, and the completion queue still yields every request. Those that
/// the device does not report come as flushed, once the last [`QpControl`] is gone too.
#[doc(alias("ibv_qp", "qp"))]
pub struct QueuePair<T> {
    pub(super) sends: SendQueue<T>,
    pub(super) receives: ReceiveQueue<T>,
    pub(super) sizes: QueueSizes,
}

impl<T: Send + 'static> QueuePair<T> {
    /// Makes a queue pair in RESET, unless it could overflow `completions`.
    #[doc(alias("ibv_create_qp", "rdma_create_qp"))]
    #[inline(never)]
    pub fn new(
        domain: &Domain,
        completions: &mut CompletionQueue<T>,
        sizes: &QueueSizes,
    ) -> Result<Self> {
        Self::create(domain, completions, None, sizes, None)
    }

    /// Makes a queue pair in RESET that takes its receives from `shared`, whatever `sizes` says of
    /// receives. `completions` is the queue that `shared` was made with.
    #[inline(never)]
    pub fn with_shared_receives(
        shared: &SharedReceiveQueue<T>,
        completions: &mut CompletionQueue<T>,
        sizes: &QueueSizes,
    ) -> Result<Self> {
        if shared.owned.dependencies().event_sender.bell != completions.bell() {
            return Err(Error::Foreign("shared receive queue"));
        }
        Self::create(shared.domain(), completions, Some(shared), &sizes.receives(0), None)
    }

    /// It is UD if it has `on_ethernet`, which is set once its port is known.
    pub(super) fn create(
        domain: &Domain,
        completions: &mut CompletionQueue<T>,
        shared: Option<&SharedReceiveQueue<T>>,
        sizes: &QueueSizes,
        on_ethernet: Option<Arc<AtomicBool>>,
    ) -> Result<Self> {
        let mut capacity = sizes.capacity(&domain.device().limits())?;
        let (receives, is_datagram) = (shared.map(|it| it.owned.clone()), on_ethernet.is_some());
        let index = completions.require_room(sizes.completions(), false)?;
        let can_probe = !is_datagram
            && completions.has_probe_entry(index)
            && sizes.add_probe(&mut capacity, &domain.device().limits());
        let control =
            QpControl::create(domain, capacity, &completions.bell(), receives, is_datagram)?;
        Self::from_parts(control, completions, sizes, on_ethernet, can_probe)
    }

    /// `control` is new or reset, has these sizes, and completes on `completions`.
    pub(super) fn from_parts(
        mut control: QpControl,
        completions: &mut CompletionQueue<T>,
        sizes: &QueueSizes,
        on_ethernet: Option<Arc<AtomicBool>>,
        can_probe: bool,
    ) -> Result<Self> {
        let entries = sizes.completions();
        let queue_id = completions.next_queue_id(entries, false)?;
        let (sends, sent) = ring(sizes.sends);
        let (receives, received) = ring(sizes.receives);
        let lender = Lender::new(control.domain(), control.windows(), sizes.loans)?;
        let loan_table = lender.loan_table.clone();
        let watch = Arc::new(QpWatch::new(control.device().generation()));
        control.link(CqLink {
            event_sender: completions.event_sender(),
            cq_index: queue_id.index(),
            on_ethernet: on_ethernet.clone(),
            can_lend: sizes.loans > 0,
            watch: Some((watch.clone(), can_probe.then(|| completions.monitor()))),
            _slots: DropGuard::new((sends.ring(), receives.ring(), loan_table.clone())),
        });

        let (qpn, queues) = (control.number(), [sent, received]);
        completions.add_qp(TrackedQp {
            queue_id,
            qpn,
            entries,
            queues,
            loan_table,
            watch: watch.clone(),
            control: (sizes.loans > 0).then(|| control.downgrade()),
            on_ethernet,
        });
        let sends = WorkQueue::new(control.clone(), sends, queue_id, sizes.send_segments);
        let receives =
            WorkQueue::new(control, receives, queue_id.receiving(), sizes.receive_segments);
        Ok(Self {
            sends: SendQueue::new(sends, lender, sizes.inline_bytes),
            receives: ReceiveQueue { work: receives, watch },
            sizes: *sizes,
        })
    }
}

impl<T> QueuePair<T> {
    /// The number that the peer sends to.
    pub fn number(&self) -> Qpn {
        self.sends.work.control.number()
    }

    /// The domain whose buffers it takes.
    pub fn domain(&self) -> &Domain {
        self.sends.work.control.domain()
    }

    /// The sizes that it was made with.
    pub fn sizes(&self) -> &QueueSizes {
        &self.sizes
    }

    /// A handle that changes its state, from any thread.
    pub fn control(&self) -> QpControl {
        self.sends.work.control.clone()
    }

    /// How many more sends, writes and reads fit.
    pub fn send_room(&self) -> usize {
        self.sends.work.room()
    }

    /// How many more receives fit.
    pub fn recv_room(&self) -> usize {
        self.receives.work.room()
    }

    /// Whether every request and loan that it took has been polled.
    pub fn is_idle(&self) -> bool {
        self.sends.work.slots.len() + self.receives.work.slots.len() == 0
            && self.sends.lender.loan_table.is_empty()
    }

    /// Moves it to ERR, so that polling ends every request, even unsignalled ones that nothing
    /// followed. If the send queue was full, call it again after polling.
    pub fn drain(&mut self) {
        self.sends.work.control.flush();
        self.sends.flush_unsignalled();
    }

    /// Starts a batch of sends, writes and reads.
    #[inline]
    pub fn batch(&mut self) -> Batch<'_, T> {
        Batch(&mut self.sends)
    }

    /// Starts a batch of receives.
    #[inline]
    pub fn recv_batch(&mut self) -> ReceiveBatch<'_, T> {
        ReceiveBatch(&mut self.receives)
    }

    /// Posts one receive, which offers the whole capacity of its buffers to one message.
    #[doc(alias = "ibv_post_recv")]
    #[inline]
    pub fn post_recv(&mut self, buffers: impl Into<Buffers>, tag: T) -> Result<(), Refused<T>> {
        self.recv_batch().submit_with(buffers.into(), tag)
    }
}

impl<T> Drop for QueuePair<T> {
    #[inline(never)]
    fn drop(&mut self) {
        let (sends, receives) = (&mut self.sends.work, &mut self.receives.work);
        // What is only staged is handed back with the rest.
        sends.slots.publish();
        receives.slots.publish();
        // Some devices flush what is posted in ERR only when they are told again.
        if sends.slots.len() + receives.slots.len() > 0 || !self.sends.lender.loan_table.is_empty()
        {
            sends.control.flush();
        } else {
            let _ = sends.control.fail();
        }
        if !self.is_idle() || self.sends.work.control.has_shared_receives() {
            self.sends.work.control.abandon();
        }
    }
}

impl<T> fmt::Debug for QueuePair<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("QueuePair").field(&self.number()).field(&self.sizes).finish()
    }
}
