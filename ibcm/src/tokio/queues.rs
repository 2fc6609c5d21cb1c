//! The async calls of a connection that posts the program's own buffers. Posting and polling pass
//! straight to the datapath, and `notifications` does the waiting.

use std::future::poll_fn;

use ibcm_datapath::{Batch, Buffers, Completions, QueuePair, Refused};

use super::Connection;
use super::notifications::Notifications;
use super::pool::DropOnWorker;
use crate::{Completion, Pending, Result};

/// A connection's own queue pair and completion queue, for requests with tags of type `T`.
///
/// It has no task of its own, and copies nothing. A request belongs to the queue and to no future,
/// so its buffers come back in its completion, whatever is dropped meanwhile.
#[derive(Debug)]
pub struct Queues<T: Send + 'static> {
    notifications: Notifications,
    inner: DropOnWorker<crate::Queues<T>>,
}

impl<T: Send + 'static> Queues<T> {
    /// Has the current runtime watch the queues that a worker has made.
    pub(super) fn watch<Blocking: Send + 'static, Side>(
        prepared: DropOnWorker<Pending<Blocking, crate::Queues<T>>>,
        wrap: fn(DropOnWorker<Blocking>) -> Side,
    ) -> Result<Pending<Side, Self>> {
        let notifications = Notifications::new(prepared.queues.bell.clone())?;
        let Pending { side, mut queues } = prepared.into_inner();
        queues.completions.drop_on_worker();
        let queues = Self { notifications, inner: DropOnWorker::new(queues) };
        Ok(Pending::new(wrap(DropOnWorker::new(side)), queues))
    }
}

impl<Side, T: Send + 'static> Pending<Side, Queues<T>> {
    /// The queue pair, for all else that it can do.
    pub fn queue_pair(&mut self) -> &mut QueuePair<T> {
        &mut self.queues.inner.queue_pair
    }

    /// Posts a receive, so that the peer's first message finds one.
    ///
    /// If the queue is full or a buffer is of another domain, [`Refused`] gives the buffers back.
    pub fn post_recv(&mut self, buffers: impl Into<Buffers>, tag: T) -> Result<(), Refused<T>> {
        self.queue_pair().post_recv(buffers, tag)
    }
}

impl<T: Send + 'static> Connection<Queues<T>> {
    /// Starts a batch of sends, writes, reads and loans, which go with one doorbell.
    #[doc(alias = "ibv_post_send")]
    #[inline]
    pub fn batch(&mut self) -> Batch<'_, T> {
        self.queue_pair().batch()
    }

    /// Posts a receive. If the queue is full or a buffer is of another domain, [`Refused`] gives
    /// the buffers back.
    #[doc(alias = "ibv_post_recv")]
    #[inline]
    pub fn post_recv(&mut self, buffers: impl Into<Buffers>, tag: T) -> Result<(), Refused<T>> {
        self.queue_pair().post_recv(buffers, tag)
    }

    /// The queue pair, for all else that it can do.
    #[inline]
    pub fn queue_pair(&mut self) -> &mut QueuePair<T> {
        &mut self.queues.inner.queue_pair
    }

    /// The completions that are ready, without waiting.
    #[doc(alias = "ibv_poll_cq")]
    #[inline]
    pub fn poll(&mut self) -> Completions<'_, T> {
        self.queues.inner.completions.poll()
    }

    /// Waits for the next completion. Once the connection has ended and every request has come
    /// back, it fails with the cause. Dropping the future loses nothing.
    pub async fn next_completion(&mut self) -> Result<Completion<T>> {
        let (handle, Queues { notifications, inner }) = (&self.handle, &mut self.queues);
        let crate::Queues { queue_pair, completions, .. } = &mut **inner;
        // What the device refused of a batch that was merely dropped would never complete.
        if handle.is_open() {
            queue_pair.batch().submit()?;
        }
        let next = poll_fn(|context| {
            notifications.poll(context, completions, |completions| {
                if let Some(completion) = completions.poll().next() {
                    return Some(Ok(completion));
                }
                let end = handle.control.state.end()?;
                if !queue_pair.is_idle() {
                    queue_pair.drain();
                }
                queue_pair.is_idle().then(|| Err(end.error()))
            })
        });
        next.await
            .and_then(|next| next)
            .map_err(|error| error.during("wait for", handle.peer_address()))
    }
}
