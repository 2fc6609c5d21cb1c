//! One receive queue for many queue pairs.

use std::sync::Arc;
use std::{fmt, ptr};

use super::sizes::MAX_DEPTH;
use super::work_queue::{describe, refusal};
use crate::completion::{Lane, Mailbox, Notice, SharedRoute, Slot};
use crate::lock_free::Pigeonholes;
use crate::owned::{Keeper, Owned};
use crate::seam::{Object, ReceiveRequest};
use crate::{Buffers, CompletionQueue, Domain, Error, Kind, Refused, Result};

/// Receives that any of [its queue pairs](crate::QueuePair::with_shared_receives) may use, so that
/// an idle one holds no buffer. Each completion says which one did.
///
/// Those still posted when it and its last queue pair are gone come back flushed, with number 0.
/// So may one that a queue pair had half filled when it was dropped, if the device reports it late.
pub struct SharedReceiveQueue<T> {
    pub(super) owned: Arc<Owned<Needs>>,
    slots: Arc<Pigeonholes<Slot<T>>>,
    lane: Lane,
    last_place: u32,
}

/// Dropped once the device has destroyed the queue.
pub(super) struct Needs {
    pub domain: Domain,
    pub mailbox: Mailbox,
    route: usize,
    _slots: Keeper,
}

impl Drop for Needs {
    fn drop(&mut self) {
        self.mailbox.send(Notice::SharedDestroyed(self.route));
    }
}

impl<T: Send + 'static> SharedReceiveQueue<T> {
    /// Makes a queue for `depth` receives, which takes as many entries of `completions`.
    #[inline(never)]
    pub fn new(domain: &Domain, completions: &mut CompletionQueue<T>, depth: u32) -> Result<Self> {
        let device = domain.device();
        let most = device.limits().shared_queue_depth.min(MAX_DEPTH);
        if most == 0 {
            return Err(Error::Unsupported("shared receive queues"));
        }
        Error::check_range("the depth of a shared receive queue", depth.into(), 1, most)?;
        if completions.device() != device {
            return Err(Error::ForeignCompletionQueue);
        }
        let lane = completions.next_lane(depth, true)?;
        // SAFETY: the domain is live.
        let handle = unsafe { device.backend().create_shared_queue(domain.handle(), depth, 1) }
            .map_err(|cause| Error::system("make a shared receive queue", cause))?;
        let slots = Arc::new(Pigeonholes::new(depth));
        let (mailbox, route) = (completions.mailbox(), lane.index());
        let needs =
            Needs { domain: domain.clone(), mailbox, route, _slots: Keeper::new(slots.clone()) };
        // SAFETY: the handle is new, and of this kind and device.
        let owned =
            Arc::new(unsafe { Owned::new(device, Object::SharedReceiveQueue, handle, needs) });
        completions.add_shared_route(SharedRoute { lane, slots: slots.clone() });
        Ok(Self { owned, slots, lane, last_place: 0 })
    }
}

impl<T> SharedReceiveQueue<T> {
    /// The domain whose buffers it takes.
    pub fn domain(&self) -> &Domain {
        &self.owned.needs().domain
    }

    /// How many more receives fit.
    pub fn room(&self) -> usize {
        (self.slots.count() - self.slots.filled()) as usize
    }

    /// Posts one receive, which offers the whole capacity of its buffer to one message.
    #[inline]
    pub fn post_recv(&mut self, buffer: impl Into<Buffers>, tag: T) -> Result<(), Refused<T>> {
        let (buffers, mut list) = (buffer.into(), Default::default());
        let (depth, stamp) = (self.slots.count(), SharedRoute::<T>::STAMP);
        let described = describe(&buffers, (self.domain(), 1, true), u64::MAX, &mut list);
        let vacancy = self.slots.vacancy(self.last_place).ok_or(Error::QueueFull { depth });
        let ((segment_count, length), place) = match described.and_then(|list| Ok((list, vacancy?)))
        {
            Ok(admitted) => admitted,
            Err(error) => return Err(Refused { error, buffers, tag }),
        };
        self.last_place = place;
        self.slots.put(place, stamp, Slot::new(Some(tag), Kind::Receive, buffers, length));
        let (id, segments) = (self.lane.id(place), list.as_ptr());
        let request = ReceiveRequest { id, next: ptr::null(), segments, segment_count };
        let backend = self.owned.device().backend();
        // SAFETY: the buffer is of this domain, and stays in its slot until it completes or the
        // queue is destroyed.
        let posted = unsafe { backend.post_shared_receive(self.owned.handle(), &[request]) };
        let Some(refused) = posted.err().filter(|post| post.accepted == 0) else { return Ok(()) };
        let error = refusal(refused.cause, depth);
        let taken_back = self.slots.take(place, stamp).and_then(Slot::open);
        taken_back.map_or(Ok(()), |(buffers, tag)| Err(Refused { error, buffers, tag }))
    }
}

impl<T> fmt::Debug for SharedReceiveQueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedReceiveQueue({} of {} posted)", self.slots.filled(), self.slots.count())
    }
}
