//! The RC queue pair that a program posts to: a send queue and a receive queue.
//!
//! `template.rs` makes one, `send.rs` and `receive.rs` have its batches, and `QpControl` changes
//! its state.

use std::fmt;

use ibcm_mad::Qpn;

use super::receive::ReceiveQueue;
use super::send_queue::SendQueue;
use super::{Batch, QpControl, QueueSizes, ReceiveBatch, Refused};
use crate::{Buffers, Domain, Result};

/// The posting side of an RC queue pair (`ibv_qp`).
/// It may live on another thread than its completion queue.
///
/// It takes receives from INIT on, and other requests from RTS on; in ERR they are flushed.
/// A request keeps its place in the queue until its completion has been polled.
///
/// Dropping it moves it to ERR, and the completion queue still yields every request. Those that
/// the device does not report come as flushed, once the last [`QpControl`] is gone too.
///
/// ```
/// # use ibcm_datapath::*;
/// # fn connect(_: QpControl) {}
/// # fn run(domain: &Domain, pool: &Pool) -> Result<()> {
/// let sizes = QueueSizes::default();
/// let mut completions = CompletionQueue::new(domain.device(), sizes.completions())?;
/// let mut queue_pair = QueuePair::new(domain, &mut completions, &sizes)?;
/// connect(queue_pair.control()); // moves it to RTS
///
/// queue_pair.post_recv(pool.take()?, "answer")?;
/// let mut batch = queue_pair.batch();
/// batch.send(pool.take()?, "question")?;
/// batch.submit()?;
/// # Ok(())
/// # }
/// ```
#[doc(alias("ibv_qp", "qp", "ibv_destroy_qp", "rdma_destroy_qp", "IBV_QPT_RC"))]
pub struct QueuePair<T> {
    pub(super) sends: SendQueue<T>,
    pub(super) receives: ReceiveQueue<T>,
    pub(super) sizes: QueueSizes,
}

impl<T> QueuePair<T> {
    /// The number that the peer sends to.
    #[doc(alias = "qp_num")]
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
        self.sends.work.len() + self.receives.work.len() == 0
            && self.sends.lender.loan_table.is_empty()
    }

    /// Moves the queue pair to ERR, so that polling ends every request, even unsignalled ones that
    /// no signalled request followed. If the send queue was full, call it again after polling.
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
    ///
    /// # Errors
    ///
    /// It hands the request back for the reasons of [`ReceiveBatch::recv`] and
    /// [`ReceiveBatch::submit`].
    #[doc(alias("ibv_post_recv", "rdma_post_recv", "rdma_post_recvv"))]
    #[inline(always)]
    pub fn post_recv(&mut self, buffers: impl Into<Buffers>, tag: T) -> Result<(), Refused<T>> {
        self.recv_batch().submit_with(buffers.into(), tag)
    }
}

impl<T> Drop for QueuePair<T> {
    #[inline(never)]
    fn drop(&mut self) {
        let (sends, receives) = (&mut self.sends.work, &mut self.receives.work);
        // What is only staged is handed back with the rest.
        sends.ring.nodes.publish();
        receives.ring.nodes.publish();
        // Some devices flush a request that was posted in ERR only at another move to ERR.
        if sends.len() + receives.len() > 0 || !self.sends.lender.loan_table.is_empty() {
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
