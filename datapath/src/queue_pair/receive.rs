//! The receive queue of a queue pair, and batches of receives.
//!
//! A receive of one buffer takes an inlined fast path, and any other goes through `recv_any`. Both
//! stage the request in a `WorkQueue`.

use std::sync::Arc;
use std::{io, mem};

use super::work_queue::WorkQueue;
use super::{Refused, Unsubmitted};
use crate::completion::{Posted, QpWatch, Slot};
use crate::engine::Side;
use crate::{Buffer, Buffers, Error, Kind};

pub(super) struct ReceiveQueue<T> {
    pub work: WorkQueue<T>,
    pub watch: Arc<QpWatch>,
}

impl<T> ReceiveQueue<T> {
    #[cold]
    #[inline(never)]
    fn recv_any(&mut self, mut buffers: Buffers, tag: T) -> Result<(), Refused<T>> {
        let work = &mut self.work;
        let validated = match work.validate(&buffers, None, u64::MAX) {
            Ok(validated) => validated,
            Err(_) if work.control.has_shared_receives() => {
                return Err(Refused { error: Error::ReceivesAreShared, buffers, tag });
            }
            Err(error) => return Err(Refused { error, buffers, tag }),
        };
        buffers.all_mut().iter_mut().for_each(Buffer::begin_receive);
        let posted = match buffers.take_only(|_| true) {
            Some(buffer) => Posted::Plain { tag, buffer, kind: Kind::Receive },
            None => Posted::Other(Slot::new(Some(tag), Kind::Receive, buffers, validated.length)),
        };
        work.push(validated, posted, |_| ());
        Ok(())
    }

    #[inline]
    fn doorbell(&mut self) -> io::Result<()> {
        let posted = self.work.doorbell(|| ());
        // Linux's rxe does not notice a receive that is posted in ERR until it is moved there
        // again.
        if self.work.control.is_failing() || self.watch.has_failed() {
            self.work.control.flush();
        }
        posted
    }
}

/// Receives that go to the device together, in one `ibv_post_recv`. Dropping the batch submits it,
/// as with a [`Batch`](crate::Batch).
#[doc(alias("ibv_post_recv", "ibv_recv_wr"))]
pub struct ReceiveBatch<'a, T>(pub(super) &'a mut ReceiveQueue<T>);

impl<T> ReceiveBatch<'_, T> {
    /// Adds a receive, which offers the whole capacity of its buffers to one message.
    ///
    /// # Errors
    ///
    /// It hands the request back with:
    ///
    /// - [`Error::NotReady`] before INIT.
    /// - [`Error::QueueFull`] if the receive queue is full.
    /// - [`Error::ReceivesAreShared`] if the queue pair uses a shared receive queue.
    /// - [`Error::ForeignBuffer`] if a buffer is of another domain.
    /// - [`Error::OutOfRange`] for more buffers than
    ///   [`receive_segments`](field@crate::QueueSizes::receive_segments), or more bytes than
    ///   [`MAX_MESSAGE`](crate::MAX_MESSAGE).
    #[inline(always)]
    pub fn recv(&mut self, buffers: impl Into<Buffers>, tag: T) -> Result<(), Refused<T>> {
        let (mut buffers, work) = (buffers.into(), &mut self.0.work);
        let Some((validated, mut buffer)) =
            work.validate_one(&mut buffers, Side::Receive, u64::MAX)
        else {
            return self.0.recv_any(mem::take(&mut buffers), tag);
        };
        buffer.begin_receive();
        work.push(validated, Posted::Plain { tag, buffer, kind: Kind::Receive }, |_| ());
        Ok(())
    }

    /// How many more requests fit in the receive queue.
    pub fn room(&self) -> usize {
        self.0.work.room()
    }

    /// Posts the batch's receives.
    ///
    /// # Errors
    ///
    /// If the device refuses a receive, that one and all after it are handed back, with
    /// [`Error::QueueFull`] or [`Error::Device`].
    #[inline]
    pub fn submit(self) -> Result<(), Unsubmitted<T>> {
        let mut batch = mem::ManuallyDrop::new(self);
        batch
            .0
            .doorbell()
            .map_err(|cause| batch.0.work.take_back(usize::MAX, cause, Slot::into_parts))
    }

    /// Adds one receive and rings the doorbell. Only that one is handed back.
    #[inline(always)]
    pub(super) fn submit_with(self, buffers: Buffers, tag: T) -> Result<(), Refused<T>> {
        let mut batch = mem::ManuallyDrop::new(self);
        batch.recv(buffers, tag)?;
        let Err(cause) = batch.0.doorbell() else { return Ok(()) };
        let Unsubmitted { error, mut requests } =
            batch.0.work.take_back(1, cause, Slot::into_parts);
        requests.pop().map_or(Ok(()), |(buffers, tag)| Err(Refused { error, buffers, tag }))
    }
}

impl<T> Drop for ReceiveBatch<'_, T> {
    fn drop(&mut self) {
        // What the device refuses stays staged.
        let _ = self.0.doorbell();
    }
}
