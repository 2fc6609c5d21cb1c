//! Batches of receives.

use std::sync::Arc;
use std::{io, mem, ptr};

use super::work_queue::{Validated, WorkQueue};
use super::{Refused, Unsubmitted};
use crate::backend::ReceiveRequest;
use crate::completion::{QpWatch, Slot};
use crate::{Buffers, Error, Kind};

pub(super) struct ReceiveQueue<T> {
    pub work: WorkQueue<T, ReceiveRequest>,
    pub watch: Arc<QpWatch>,
}

impl<T> ReceiveQueue<T> {
    #[inline]
    fn doorbell(&mut self) -> io::Result<()> {
        let posted = self.work.doorbell();
        // Linux's rxe does not notice a receive that is posted in ERR until it is moved there
        // again.
        if self.work.control.is_failing() || self.watch.has_failed() {
            self.work.control.flush();
        }
        posted
    }
}

/// Receives that go to the device together, in one `ibv_post_recv`. Dropped or forgotten, it acts
/// as a [`Batch`](crate::Batch) does.
#[doc(alias("ibv_post_recv", "ibv_recv_wr"))]
pub struct ReceiveBatch<'a, T>(pub(super) &'a mut ReceiveQueue<T>);

impl<T> ReceiveBatch<'_, T> {
    /// Adds a receive, which offers the whole capacity of its buffers to one message.
    #[inline]
    pub fn recv(&mut self, buffers: impl Into<Buffers>, tag: T) -> Result<(), Refused<T>> {
        let buffers = buffers.into();
        let validated = self.0.work.validate(&buffers, u64::MAX).map_err(|error| {
            if self.0.work.control.has_shared_receives() { Error::ReceivesAreShared } else { error }
        });
        let build = |Validated { id, segment_count, .. }| ReceiveRequest {
            id,
            next: ptr::null(),
            segments: ptr::null(),
            segment_count,
        };
        self.0.work.stage(validated, (Kind::Receive, buffers, tag), build).map(drop)
    }

    /// How many more requests fit in the receive queue.
    pub fn room(&self) -> usize {
        self.0.work.room()
    }

    /// Rings the doorbell.
    #[inline]
    pub fn submit(self) -> Result<(), Unsubmitted<T>> {
        let mut batch = mem::ManuallyDrop::new(self);
        batch
            .0
            .doorbell()
            .map_err(|cause| batch.0.work.take_back(usize::MAX, cause, Slot::into_parts))
    }

    /// Adds one receive and rings the doorbell. Only that one is handed back.
    #[inline]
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
