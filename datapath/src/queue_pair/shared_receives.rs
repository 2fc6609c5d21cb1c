//! The shared receive queue (SRQ): one receive queue for many queue pairs.
//!
//! Its receives complete in any order, so they wait in an `AtomicSlab` and not in a ring. The
//! completion queue takes them out through its `TrackedSrq`.

use std::sync::Arc;
use std::{fmt, ptr};

use super::errors::post_error;
use super::sg_list::{Rules, build_sg_list};
use super::sizes::MAX_DEPTH;
use crate::backend::{Object, ReceiveRequest, RequestList};
use crate::completion::{EventSender, QueueEvent, QueueId, Slot, TrackedSrq};
use crate::engine::Side;
use crate::lock_free::AtomicSlab;
use crate::owned::{DropGuard, Owned};
use crate::{Buffer, Buffers, CompletionQueue, Domain, Error, Kind, Refused, Result};

/// A shared receive queue (`ibv_srq`): receives that any of
/// [its queue pairs](crate::QueuePair::with_shared_receives) may use, so that an idle one holds no
/// buffer. Each completion says which one did.
///
/// Receives that are still posted when the queue and its last queue pair are gone come back
/// flushed, with a QPN of 0. The same may happen to a receive that a queue pair had half filled
/// when it was dropped, if the device reports it late.
///
/// ```
/// # use ibcm_datapath::*;
/// # fn run(domain: &Domain, pool: &Pool) -> Result<()> {
/// let mut completions = CompletionQueue::new(domain.device(), 1024)?;
/// let mut shared = SharedReceiveQueue::new(domain, &mut completions, 256)?;
/// shared.post_recv(pool.take()?, ())?;
/// let sizes = QueueSizes::default();
/// let first = QueuePair::with_shared_receives(&shared, &mut completions, &sizes)?;
/// let second = QueuePair::with_shared_receives(&shared, &mut completions, &sizes)?;
/// # Ok(())
/// # }
/// ```
#[doc(alias("ibv_srq", "srq", "ibv_destroy_srq", "rdma_destroy_srq"))]
pub struct SharedReceiveQueue<T> {
    pub(super) owned: Arc<Owned<Dependencies>>,
    slots: Arc<AtomicSlab<Slot<T>>>,
    queue_id: QueueId,
    last_index: u32,
}

/// Dropped once the device has destroyed the queue.
pub(super) struct Dependencies {
    pub domain: Domain,
    pub event_sender: EventSender,
    cq_index: usize,
    _slots: DropGuard,
}

impl Drop for Dependencies {
    fn drop(&mut self) {
        self.event_sender.send(QueueEvent::SharedDestroyed(self.cq_index));
    }
}

impl<T: Send + 'static> SharedReceiveQueue<T> {
    /// Makes a queue for `depth` receives, which takes as many entries of `completions`.
    ///
    /// # Errors
    ///
    /// - [`Error::Unsupported`] if the device has no shared receive queues.
    /// - [`Error::OutOfRange`] if `depth` is 0, or more than the device or this crate allows.
    /// - [`Error::ForeignCompletionQueue`] if `completions` is of another device.
    /// - [`Error::CompletionQueueTooSmall`] if it has fewer than `depth` free entries.
    /// - [`Error::Device`] if the device refuses.
    #[doc(alias("ibv_create_srq", "rdma_create_srq"))]
    #[inline(never)]
    pub fn new(domain: &Domain, completions: &mut CompletionQueue<T>, depth: u32) -> Result<Self> {
        let device = domain.device();
        let max = device.limits().shared_queue_depth.min(MAX_DEPTH);
        if max == 0 {
            return Err(Error::Unsupported("shared receive queues"));
        }
        Error::check_range("the depth of a shared receive queue", depth.into(), 1, max)?;
        if completions.device() != device {
            return Err(Error::ForeignCompletionQueue);
        }
        let queue_id = completions.next_queue_id(depth, true)?;
        // SAFETY: the domain is live.
        let handle = unsafe { device.backend().create_shared_queue(domain.handle(), depth, 1) }
            .map_err(|cause| Error::system("make a shared receive queue", cause))?;
        let slots = Arc::new(AtomicSlab::new(depth));
        let (event_sender, cq_index) = (completions.event_sender(), queue_id.index());
        let dependencies = Dependencies {
            domain: domain.clone(),
            event_sender,
            cq_index,
            _slots: DropGuard::new(slots.clone()),
        };
        // SAFETY: the handle is new, and of this kind and device.
        let owned = Arc::new(unsafe {
            Owned::new(device, Object::SharedReceiveQueue, handle, dependencies)
        });
        completions.add_srq(TrackedSrq { queue_id, slots: slots.clone() });
        Ok(Self { owned, slots, queue_id, last_index: 0 })
    }
}

impl<T> SharedReceiveQueue<T> {
    /// The domain whose buffers it takes.
    pub fn domain(&self) -> &Domain {
        &self.owned.dependencies().domain
    }

    /// How many more receives fit.
    pub fn room(&self) -> usize {
        (self.slots.capacity() - self.slots.len()) as usize
    }

    /// Posts one receive, which offers the whole capacity of its buffer to one message.
    ///
    /// # Errors
    ///
    /// It hands the request back with [`Error::OutOfRange`] for more than one buffer,
    /// [`Error::ForeignBuffer`] for one of another domain, [`Error::QueueFull`] if the queue is
    /// full, and [`Error::Device`] if the device refuses the post.
    #[doc(alias = "ibv_post_srq_recv")]
    #[inline]
    pub fn post_recv(&mut self, buffer: impl Into<Buffers>, tag: T) -> Result<(), Refused<T>> {
        let (mut buffers, mut list) = (buffer.into(), Default::default());
        let (depth, version) = (self.slots.capacity(), TrackedSrq::<T>::VERSION);
        let rules = Rules::new(self.domain(), Side::Receive, 1);
        let listed = build_sg_list(&buffers, None, &rules, u64::MAX, &mut list);
        let vacancy = self.slots.next_vacant(self.last_index).ok_or(Error::QueueFull { depth });
        let ((segment_count, length), index) = match listed.and_then(|list| Ok((list, vacancy?))) {
            Ok(validated) => validated,
            Err(error) => return Err(Refused { error, buffers, tag }),
        };
        self.last_index = index;
        buffers.all_mut().iter_mut().for_each(Buffer::begin_receive);
        self.slots.insert(index, version, Slot::new(Some(tag), Kind::Receive, buffers, length));
        let (id, segments) = (self.queue_id.wr_id(index), list.as_ptr());
        let request = ReceiveRequest { id, next: ptr::null(), segments, segment_count };
        let backend = self.owned.device().backend();
        // SAFETY: the buffer is of this domain, and stays in its slot until it completes or the
        // queue is destroyed.
        let posted =
            unsafe { backend.post_shared_receive(self.owned.handle(), RequestList::new(&request)) };
        let Some(refused) = posted.err().filter(|post| post.accepted == 0) else { return Ok(()) };
        let error = post_error(refused.cause, depth);
        let taken_back = self.slots.take(index, version).and_then(Slot::into_parts);
        taken_back.map_or(Ok(()), |(buffers, tag)| Err(Refused { error, buffers, tag }))
    }
}

impl<T> fmt::Debug for SharedReceiveQueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedReceiveQueue({} of {} posted)", self.slots.len(), self.slots.capacity())
    }
}
