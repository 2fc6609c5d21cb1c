//! The calls of a connection that posts the program's own buffers, with many operations in flight.
//! They pass straight to the datapath. Only `next_completion` also looks at the connection's state.

use std::time::Duration;

use ibcm_datapath::{Batch, Buffers, Completions, Poster, QueuePair, Refused};

use super::open::Connection;
use super::queues::Queues;
use crate::deadline::Deadline;
use crate::{Error, Result};

impl<T> Connection<Queues<T>> {
    /// Starts a batch of sends, writes and reads, which go with one doorbell.
    #[doc(alias(
        "ibv_post_send",
        "rdma_post_send",
        "rdma_post_sendv",
        "rdma_post_readv",
        "rdma_post_writev"
    ))]
    #[inline]
    pub fn batch(&mut self) -> Batch<'_, T> {
        self.queues.queue_pair.batch()
    }

    /// Posts a receive. If the queue is full or a buffer is of another domain, [`Refused`] gives
    /// the buffers back.
    #[doc(alias("ibv_post_recv", "rdma_post_recv", "rdma_post_recvv"))]
    #[inline]
    pub fn post_recv(&mut self, buffers: impl Into<Buffers>, tag: T) -> Result<(), Refused<T>> {
        self.queues.queue_pair.post_recv(buffers, tag)
    }

    /// The queue pair, for all else that it can do.
    pub fn queue_pair(&mut self) -> &mut QueuePair<T> {
        &mut self.queues.queue_pair
    }

    /// Splits its queues among threads, before anything is sent: see [`Poster`]. The connection
    /// stays open for as long as the first of the two results is kept.
    ///
    /// It fails with [`WrongState`](crate::ErrorKind::WrongState) if the queues can no longer be
    /// split, and with [`InvalidInput`](crate::ErrorKind::InvalidInput) if `threads` is 0 or more
    /// than the depth of the send queue.
    pub fn share(self, threads: usize) -> Result<(Connection<()>, Vec<Poster<T>>)> {
        let Self { control, queues: Queues { queue_pair, completions, .. } } = self;
        Ok((Connection { control, queues: () }, queue_pair.share(*completions, threads)?))
    }

    /// The completions that are ready: each with its tag, status and buffers, even after a flush.
    #[doc(alias = "ibv_poll_cq")]
    #[inline]
    pub fn poll(&mut self) -> Completions<'_, T> {
        self.queues.completions.poll()
    }

    /// Takes the next completion as [`next_completion`](Self::next_completion) does, or fails with
    /// [`WouldBlock`](crate::ErrorKind::WouldBlock).
    pub fn try_next_completion(&mut self) -> Result<crate::Completion<T>> {
        self.next_completion(Duration::ZERO).map_err(Error::of_try)
    }

    /// Waits for the next completion. Once the connection has ended and every request has come
    /// back, it fails with the cause; after `timeout`, with
    /// [`TimedOut`](crate::ErrorKind::TimedOut).
    ///
    /// After an orderly end the cause is [`Closed`](crate::ErrorKind::Closed). A request that has
    /// failed is no error of this call: its completion has the status.
    #[doc(alias("rdma_get_send_comp", "rdma_get_recv_comp", "ibv_get_cq_event"))]
    pub fn next_completion(&mut self, timeout: Duration) -> Result<crate::Completion<T>> {
        let deadline = Deadline::after(timeout);
        let Queues { queue_pair, completions, bell } = &mut self.queues;
        // What the device refused of a batch that was merely dropped would never complete.
        if !self.control.state.has_ended() {
            queue_pair.batch().submit()?;
        }
        let mut armed = false;
        loop {
            if let Some(completion) = completions.poll().next() {
                return Ok(completion);
            }
            match self.control.state.end() {
                Some(end) if queue_pair.is_idle() => {
                    return Err(end.error().during("wait for", self.control.peer));
                }
                Some(_) if !armed => queue_pair.drain(),
                _ => {}
            }
            if deadline.has_passed() {
                return Err(Error::late().during("wait for", self.control.peer));
            }
            if armed {
                bell.wait(deadline.0)?;
            } else {
                completions.arm()?;
            }
            armed = !armed;
        }
    }
}
