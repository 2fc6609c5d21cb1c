//! One side of a queue pair: stages requests, and posts them with one doorbell.

use std::{io, ptr};

use ibcm_mad::QpState;

use super::errors::post_error;
use super::sg_list::build_sg_list;
use super::{QpControl, Refused, Unsubmitted};
use crate::backend::{Backend, Handle, PartialPost, ReceiveRequest, Segment, SendRequest};
use crate::completion::{QueueId, Slot};
use crate::lock_free::Producer;
use crate::{Buffers, Error, Kind, MAX_SEGMENTS, Result};

/// What differs between the send queue and the receive queue.
pub(crate) trait Request: Sized {
    /// The first state in which the device takes it.
    const EARLIEST: QpState;
    /// Whether it offers the whole capacity of its buffers.
    const WHOLE: bool;

    fn id(&self) -> u64;

    fn link(&mut self, next: *const Self, segments: *const Segment);

    /// # Safety
    ///
    /// As for [`Backend::post_send`].
    unsafe fn post(to: &dyn Backend, queue_pair: Handle, all: &[Self]) -> Result<(), PartialPost>;
}

macro_rules! request {
    ($name:ident, $earliest:ident, $whole:literal, $post:ident) => {
        impl Request for $name {
            const EARLIEST: QpState = QpState::$earliest;
            const WHOLE: bool = $whole;

            #[inline]
            fn id(&self) -> u64 {
                self.id
            }

            #[inline]
            fn link(&mut self, next: *const Self, segments: *const Segment) {
                (self.next, self.segments) = (next, segments);
            }

            #[inline]
            unsafe fn post(to: &dyn Backend, qp: Handle, all: &[Self]) -> Result<(), PartialPost> {
                // SAFETY: the caller's promise is the same.
                unsafe { to.$post(qp, all) }
            }
        }
    };
}

request!(SendRequest, ReadyToSend, false, post_send);
request!(ReceiveRequest, Init, true, post_receive);

/// A request that has passed every check, and whose segments are in place.
#[derive(Clone, Copy)]
pub(crate) struct Validated {
    pub id: u64,
    pub segment_count: i32,
    pub length: u32,
}

pub(crate) struct WorkQueue<T, R> {
    pub control: QpControl,
    pub slots: Producer<Slot<T>>,
    /// The requests of the newest slots, which the device has not seen. It never reallocates.
    pub staged: Vec<R>,
    queue_id: QueueId,
    max_segments: u32,
    /// By sequence number, like the slots.
    segments: Box<[[Segment; MAX_SEGMENTS]]>,
}

// SAFETY: the pointers in `staged` are set afresh for each post, and followed only during it.
unsafe impl<T: Send, R: Request> Send for WorkQueue<T, R> {}
// SAFETY: as above, and a shared reference reaches no tag.
unsafe impl<T: Send, R: Request> Sync for WorkQueue<T, R> {}

impl<T, R: Request> WorkQueue<T, R> {
    pub fn new(control: QpControl, slots: Producer<Slot<T>>, queue_id: QueueId, max: u32) -> Self {
        let depth = slots.depth() as usize;
        let segments = vec![Default::default(); depth.next_power_of_two()].into();
        let staged = Vec::with_capacity(depth);
        Self { control, slots, staged, queue_id, max_segments: max, segments }
    }

    pub fn room(&self) -> usize {
        (self.slots.depth() - self.slots.len()) as usize
    }

    /// Where the next request's segments and inline data go.
    #[inline]
    pub fn next_position(&self) -> usize {
        self.slots.next_sequence() as usize & (self.segments.len() - 1)
    }

    /// Checks that one more request may be staged, and gives its ID.
    #[inline]
    fn next_id(&mut self) -> Result<u64> {
        // Some providers take a request that is too early, and report an error all the same.
        let highest_state = self.control.highest_state();
        if highest_state < R::EARLIEST.into() {
            return Err(Error::NotReady { state: highest_state.into() });
        }
        if !self.slots.has_room() {
            return Err(Error::QueueFull { depth: self.slots.depth() });
        }
        Ok(self.queue_id.wr_id(self.slots.next_sequence()))
    }

    /// Validates a request for `buffers`, which may hold `room` bytes at most.
    #[inline(always)]
    pub fn validate(&mut self, buffers: &Buffers, room: u64) -> Result<Validated> {
        let id = self.next_id()?;
        let segments = &mut self.segments[self.next_position()];
        let rules = (self.control.domain(), self.max_segments, R::WHOLE);
        let (segment_count, length) = build_sg_list(buffers, rules, room, segments)?;
        Ok(Validated { id, segment_count, length })
    }

    /// Validates a request that moves no bytes.
    pub fn validate_empty(&mut self) -> Result<Validated> {
        Ok(Validated { id: self.next_id()?, segment_count: 0, length: 0 })
    }

    /// Validates a request for the `length` bytes at `start`, which the post will copy.
    #[inline]
    pub fn validate_inline(&mut self, start: *const u8, length: u32) -> Result<Validated> {
        let id = self.next_id()?;
        let address = start.expose_provenance() as u64;
        self.segments[self.next_position()][0] = Segment { address, length, local_key: 0 };
        Ok(Validated { id, segment_count: (length != 0).into(), length })
    }

    /// Stages a request if it is valid, or else hands it back.
    #[inline(always)]
    pub fn stage(
        &mut self,
        validated: Result<Validated>,
        (kind, buffers, tag): (Kind, Buffers, T),
        request: impl FnOnce(Validated) -> R,
    ) -> Result<&mut R, Refused<T>> {
        match validated {
            Ok(validated) => {
                let slot = Slot::new(Some(tag), kind, buffers, validated.length);
                Ok(self.push(slot, request(validated)))
            }
            Err(error) => Err(Refused { error, buffers, tag }),
        }
    }

    /// Stages a request that has just been validated.
    #[inline(always)]
    pub fn push(&mut self, slot: Slot<T>, request: R) -> &mut R {
        self.slots.push(slot);
        let position = self.staged.len();
        self.staged.push(request);
        &mut self.staged[position]
    }

    /// Posts what is staged. What the device refuses stays staged.
    #[inline(always)]
    pub fn doorbell(&mut self) -> io::Result<()> {
        let count = self.staged.len();
        if count == 0 {
            return Ok(());
        }
        let (first, mask) = (self.staged.as_mut_ptr(), self.segments.len() - 1);
        let mut next = ptr::null();
        for position in (0..count).rev() {
            // SAFETY: the position is within `staged`, to which no reference is alive.
            let request = unsafe { &mut *first.add(position) };
            request.link(next, self.segments[request.id() as usize & mask].as_ptr());
            next = first.wrapping_add(position);
        }
        self.slots.publish();
        let backend = self.control.device().backend();
        // SAFETY: the requests are linked. Their buffers are of this domain, and stay in the
        // slots until they complete or the queue pair is destroyed.
        match unsafe { R::post(backend, self.control.handle(), &self.staged) } {
            Ok(()) => {
                self.staged.clear();
                Ok(())
            }
            Err(PartialPost { accepted, cause }) => {
                self.staged.drain(..accepted);
                Err(cause)
            }
        }
    }

    /// Hands back at most `count` of what the doorbell left staged, each as `unpack` returns it.
    #[cold]
    pub fn take_back(
        &mut self,
        count: usize,
        cause: io::Error,
        unpack: impl FnMut(Slot<T>) -> Option<(Buffers, T)>,
    ) -> Unsubmitted<T> {
        let refused = self.staged.drain(self.staged.len().saturating_sub(count)..);
        // SAFETY: each staged request has one of the newest slots. The device has not taken it,
        // so no completion leads the consumer to it.
        let slots = refused.filter_map(|_| unsafe { self.slots.retract() });
        let mut requests: Vec<_> = slots.filter_map(unpack).collect();
        requests.reverse();
        Unsubmitted { error: post_error(cause, self.slots.depth()), requests }
    }
}
