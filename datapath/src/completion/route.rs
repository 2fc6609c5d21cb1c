//! What a completion queue knows of each of its queues.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ibcm_mad::Qpn;

use super::{Completion, Concerns, Kind, Lane, Sender, Slot, Watch, WcStatus};
use crate::lending::Ledger;
use crate::lock_free::{Consumer, Pigeonholes};
use crate::seam::{WorkCompletion, status};

/// Completions that no completion of the device stands for.
pub(crate) type Ended<T> = VecDeque<Completion<T>>;

/// One queue pair, as its completion queue sees it.
pub(crate) struct Route<T> {
    pub lane: Lane,
    pub qpn: Qpn,
    /// The entries of the completion queue that it can fill.
    pub entries: u32,
    /// The send queue, then the receive queue.
    pub queues: [Consumer<Slot<T>>; 2],
    pub ledger: Arc<Ledger<T>>,
    /// Tells the queue pair that a request has failed, which for RC means that it is in ERR.
    pub failed: Arc<AtomicBool>,
    /// For a datagram queue pair: whether its port is Ethernet.
    pub on_ethernet: Option<Arc<AtomicBool>>,
    pub watch: Option<Arc<Watch>>,
}

/// One shared receive queue. A request's number is that of its hole.
pub(crate) struct SharedRoute<T> {
    pub lane: Lane,
    pub slots: Arc<Pigeonholes<Slot<T>>>,
}

impl<T> Route<T> {
    /// Whether the request with this ID is outstanding here.
    #[inline]
    pub fn awaits(&self, id: u64) -> bool {
        let lane = Lane::of(id);
        lane.receiving() == self.lane.receiving() && self.queues[lane.queue()].holds(id as u32)
    }

    /// Whether the request with this ID is the oldest of its queue.
    #[inline]
    pub fn is_next(&self, id: u64) -> bool {
        self.queues[Lane::of(id).queue()].next_sequence() == id as u32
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
        ended: &mut Ended<T>,
    ) -> Option<Completion<T>> {
        let failed = self.is_next(work.id) && work.status != status::SUCCESS;
        // SAFETY: the device took this request, so it is not retracted, and has finished with it.
        let slot = unsafe { self.queues[Lane::of(work.id).queue()].pop() }?;
        self.settle(slot, work, failed, ended)
    }

    /// Makes a completion of one of its requests, and ends the loans that end with it.
    #[inline]
    pub fn settle(
        &self,
        slot: Slot<T>,
        work: &WorkCompletion,
        failed: bool,
        ended: &mut Ended<T>,
    ) -> Option<Completion<T>> {
        if failed {
            return self.fail(slot, WcStatus::from_code(work.status), ended);
        }
        if let (Kind::Invalidate, &Concerns::Loan(ticket)) = (slot.kind, &slot.concerns) {
            return self.ledger.end(ticket, self.qpn, Ok(()));
        }
        let mut done = slot.succeed(self.qpn, work)?;
        if let (Some(on_ethernet), Kind::Receive) = (&self.on_ethernet, done.kind) {
            done.sender = Some(Sender::of(work, &done.buffers, on_ethernet.load(Relaxed)));
        }
        if let Some(ticket) = done.invalidated.and_then(|key| self.ledger.find(key)) {
            ended.extend(self.ledger.end(ticket, self.qpn, Ok(())));
        }
        Some(done)
    }

    #[cold]
    fn fail(
        &self,
        slot: Slot<T>,
        failure: WcStatus,
        ended: &mut Ended<T>,
    ) -> Option<Completion<T>> {
        self.failed.store(true, Relaxed);
        self.watch.as_ref().inspect(|watch| watch.fail(failure));
        if let Concerns::Loan(ticket) = slot.concerns {
            ended.extend(self.ledger.end(ticket, self.qpn, Err(failure)));
        }
        self.ledger.flush(self.qpn, ended);
        slot.fail(self.qpn, failure)
    }

    /// Ends, as flushed, all that the device never reported.
    ///
    /// # Safety
    ///
    /// The queue pair is destroyed.
    #[cold]
    pub unsafe fn flush(mut self, ended: &mut Ended<T>) {
        for queue in &mut self.queues {
            while !queue.is_empty() {
                // SAFETY: the queue has a request, and neither the producer nor the device is left.
                ended.extend(
                    unsafe { queue.pop() }.and_then(|slot| slot.fail(self.qpn, WcStatus::Flushed)),
                );
            }
        }
        self.ledger.flush(self.qpn, ended);
    }
}

impl<T> SharedRoute<T> {
    /// The stamp of every request: the device reports each once, so none is ever late.
    pub const STAMP: u64 = 0;
}
