//! The fast path: many operations in flight, in the application's own buffers.

use std::time::Duration;

use ibcm_datapath::{Batch, Buffers, Completions, Poster, QueuePair, Refused};

use super::open::Connection;
use super::queues::Queues;
use crate::deadline::Deadline;
use crate::{Error, Result};

impl<T> Connection<Queues<T>> {
    /// Starts a batch of sends, writes and reads, which go with one doorbell.
    #[inline]
    pub fn batch(&mut self) -> Batch<'_, T> {
        self.queues.queue_pair.batch()
    }

    /// Posts a receive.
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
    pub fn share(self, threads: usize) -> Result<(Connection<()>, Vec<Poster<T>>)> {
        let Self { control, queues: Queues { queue_pair, completions, .. } } = self;
        Ok((Connection { control, queues: () }, queue_pair.share(*completions, threads)?))
    }

    /// The completions that are ready: each with its tag, status and buffers, even after a flush.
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
    /// back, it fails with the cause; after `timeout`, with [`TimedOut`](crate::ErrorKind::TimedOut).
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
