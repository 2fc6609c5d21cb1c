//! What a completion queue knows of each of its queue pairs and shared receive queues.
//!
//! These types hold the consumer's end of the rings. The slow path of polling calls them to turn a
//! work completion into a `Completion`, and to end the loans that end with it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use ibcm_mad::Qpn;

use super::{
    Completion, Kind, PostedRing, QpWatch, QueueId, Resource, Sender, Slot, Synthetic, WcStatus,
};
use crate::backend::{WorkCompletion, status};
use crate::lending::LoanTable;
use crate::lock_free::AtomicSlab;

/// Lets a completion queue move a queue pair to ERR, without depending on `queue_pair`.
pub(crate) trait Flush: Send + Sync {
    /// Moves it to ERR, and returns whether it is there.
    fn flush(&self) -> bool;
}

/// One queue pair, as its completion queue sees it.
pub(crate) struct TrackedQp<T> {
    pub queue_id: QueueId,
    pub qpn: Qpn,
    /// The entries of the completion queue that it can fill.
    pub entries: u32,
    /// The send queue, then the receive queue.
    pub rings: [Arc<PostedRing<T>>; 2],
    pub loan_table: Arc<LoanTable<T>>,
    pub watch: Arc<QpWatch>,
    /// Only for a queue pair that can lend: a way to move it to ERR, and its loan table as a value
    /// that a worker can drop.
    pub control: Option<(Weak<dyn Flush>, Arc<dyn Send + Sync>)>,
    /// For a datagram queue pair: whether its port is Ethernet.
    pub on_ethernet: Option<Arc<AtomicBool>>,
}

/// One shared receive queue. A request's number is its index in the slab.
pub(crate) struct TrackedSrq<T> {
    pub queue_id: QueueId,
    pub slots: Arc<AtomicSlab<Slot<T>>>,
}

impl<T> TrackedQp<T> {
    /// Whether the request with this ID is outstanding here.
    #[inline]
    pub fn awaits(&self, id: u64) -> bool {
        let queue_id = QueueId::from_wr_id(id);
        queue_id.receiving() == self.queue_id.receiving()
            && self.rings[queue_id.queue()].holds(id as u32)
    }

    /// Whether the request with this ID is the oldest of its queue.
    #[inline]
    pub fn is_next(&self, id: u64) -> bool {
        self.rings[QueueId::from_wr_id(id).queue()].oldest().is_some_and(|node| node.id() == id)
    }

    /// Ends the oldest request of the queue that `work` came from. If that is an earlier one than
    /// `work` names, it was unsignalled, and has worked: a failure is always reported.
    ///
    /// # Safety
    ///
    /// The device reported `work`, and `awaits` holds for it.
    #[inline]
    pub unsafe fn complete(
        &mut self,
        work: &WorkCompletion,
        synthetic: &mut Synthetic<T>,
    ) -> Option<Completion<T>> {
        let failed = self.is_next(work.id) && work.status != status::SUCCESS;
        let ring = &self.rings[QueueId::from_wr_id(work.id).queue()];
        // SAFETY: the device took this request, so it is not retracted, and has finished with it.
        let slot = unsafe { ring.pop(ring.oldest()?) }.into_slot();
        self.finish(slot, work, failed, synthetic)
    }

    /// Makes a completion of one of its requests, and ends the loans that end with it.
    #[inline]
    pub fn finish(
        &self,
        slot: Slot<T>,
        work: &WorkCompletion,
        failed: bool,
        synthetic: &mut Synthetic<T>,
    ) -> Option<Completion<T>> {
        if failed {
            return self.fail(slot, WcStatus::from_code(work.status), synthetic);
        }
        self.watch.note_success(slot.kind == Kind::Receive);
        if let (Kind::Invalidate, &Resource::Loan(loan_id)) = (slot.kind, &slot.resource) {
            return self.loan_table.end(loan_id, self.qpn, Ok(()));
        }
        let mut done = slot.succeed(self.qpn, work)?;
        if let (Some(on_ethernet), Kind::Receive) = (&self.on_ethernet, done.kind) {
            done.sender = Some(Sender::of(work, &done.buffers, on_ethernet.load(Relaxed)));
        }
        if let Some(loan_id) = done.invalidated.and_then(|key| self.loan_table.find(key)) {
            synthetic.extend(self.loan_table.end(loan_id, self.qpn, Ok(())));
        }
        Some(done)
    }

    #[cold]
    fn fail(
        &self,
        slot: Slot<T>,
        failure: WcStatus,
        synthetic: &mut Synthetic<T>,
    ) -> Option<Completion<T>> {
        self.watch.note_failure(failure);
        // A device may go on answering earlier reads after it has reported a failure. If we cannot
        // stop it, the loans end when the queue pair is destroyed.
        let control = self.control.as_ref().filter(|_| !self.loan_table.is_empty());
        if control.and_then(|(control, _)| control.upgrade()).is_some_and(|control| control.flush())
        {
            if let Resource::Loan(loan_id) = slot.resource {
                synthetic.extend(self.loan_table.end(loan_id, self.qpn, Err(failure)));
            }
            self.loan_table.flush(self.qpn, synthetic);
        }
        slot.fail(self.qpn, failure)
    }

    /// Ends, as flushed, all that the device never reported.
    ///
    /// # Safety
    ///
    /// The queue pair is destroyed.
    #[cold]
    pub unsafe fn flush(&self, synthetic: &mut Synthetic<T>) {
        for ring in &self.rings {
            while let Some(oldest) = ring.oldest() {
                // SAFETY: neither the producer nor the device is left.
                let slot = unsafe { ring.pop(oldest) }.into_slot();
                synthetic.extend(slot.fail(self.qpn, WcStatus::Flushed));
            }
        }
        self.loan_table.flush(self.qpn, synthetic);
    }
}

impl<T> TrackedSrq<T> {
    /// The version of every request: the device reports each once, so none is ever late.
    pub const VERSION: u64 = 0;
}
