//! One side of a queue pair: stages requests, and posts them with one doorbell.

use std::{io, ptr};

use ibcm_mad::QpState;
use rustix::io::Errno;

use super::{QpControl, Refused, Unsubmitted};
use crate::completion::{Lane, Slot};
use crate::lock_free::Producer;
use crate::seam::{Backend, Handle, PartialPost, ReceiveRequest, Segment, SendRequest};
use crate::{Buffers, Domain, Error, Kind, MAX_MESSAGE, MAX_SEGMENTS, Result};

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
pub(crate) struct Admitted {
    pub id: u64,
    pub segment_count: i32,
    pub length: u32,
}

pub(crate) struct WorkQueue<T, R> {
    pub control: QpControl,
    pub slots: Producer<Slot<T>>,
    /// The requests of the newest slots, which the device has not seen. It never reallocates.
    pub staged: Vec<R>,
    lane: Lane,
    most_segments: u32,
    /// By sequence number, like the slots.
    segments: Box<[[Segment; MAX_SEGMENTS]]>,
}

// SAFETY: the pointers in `staged` are set afresh for each post, and followed only during it.
unsafe impl<T: Send, R: Request> Send for WorkQueue<T, R> {}
// SAFETY: as above, and a shared reference reaches no tag.
unsafe impl<T: Send, R: Request> Sync for WorkQueue<T, R> {}

impl<T, R: Request> WorkQueue<T, R> {
    pub fn new(control: QpControl, slots: Producer<Slot<T>>, lane: Lane, most: u32) -> Self {
        let depth = slots.depth() as usize;
        let segments = vec![Default::default(); depth.next_power_of_two()].into();
        let staged = Vec::with_capacity(depth);
        Self { control, slots, staged, lane, most_segments: most, segments }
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
        let reached = self.control.reached();
        if reached < R::EARLIEST.into() {
            return Err(Error::NotReady { state: reached.into() });
        }
        if !self.slots.has_room() {
            return Err(Error::QueueFull { depth: self.slots.depth() });
        }
        Ok(self.lane.id(self.slots.next_sequence()))
    }

    /// Admits a request for `buffers`, which may hold `room` bytes at most.
    #[inline(always)]
    pub fn admit(&mut self, buffers: &Buffers, room: u64) -> Result<Admitted> {
        let id = self.next_id()?;
        let segments = &mut self.segments[self.next_position()];
        let rules = (self.control.domain(), self.most_segments, R::WHOLE);
        let (segment_count, length) = describe(buffers, rules, room, segments)?;
        Ok(Admitted { id, segment_count, length })
    }

    /// Admits a request that moves no bytes.
    pub fn admit_empty(&mut self) -> Result<Admitted> {
        Ok(Admitted { id: self.next_id()?, segment_count: 0, length: 0 })
    }

    /// Admits a request for the `length` bytes at `start`, which the post will copy.
    #[inline]
    pub fn admit_inline(&mut self, start: *const u8, length: u32) -> Result<Admitted> {
        let id = self.next_id()?;
        let address = start.expose_provenance() as u64;
        self.segments[self.next_position()][0] = Segment { address, length, local_key: 0 };
        Ok(Admitted { id, segment_count: (length != 0).into(), length })
    }

    /// Stages a request if it was admitted, and else hands it back.
    #[inline(always)]
    pub fn stage(
        &mut self,
        admitted: Result<Admitted>,
        (kind, buffers, tag): (Kind, Buffers, T),
        request: impl FnOnce(Admitted) -> R,
    ) -> Result<&mut R, Refused<T>> {
        match admitted {
            Ok(admitted) => {
                let slot = Slot::new(Some(tag), kind, buffers, admitted.length);
                Ok(self.push(slot, request(admitted)))
            }
            Err(error) => Err(Refused { error, buffers, tag }),
        }
    }

    /// Stages a request that has just been admitted.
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

    /// Hands back at most `count` of what the doorbell left staged, each as `open` finds it.
    #[cold]
    pub fn take_back(
        &mut self,
        count: usize,
        cause: io::Error,
        open: impl FnMut(Slot<T>) -> Option<(Buffers, T)>,
    ) -> Unsubmitted<T> {
        let refused = self.staged.drain(self.staged.len().saturating_sub(count)..);
        // SAFETY: each staged request has one of the newest slots. The device has not taken it,
        // so no completion leads the consumer to it.
        let slots = refused.filter_map(|_| unsafe { self.slots.retract() });
        let mut requests: Vec<_> = slots.filter_map(open).collect();
        requests.reverse();
        Unsubmitted { error: refusal(cause, self.slots.depth()), requests }
    }
}

pub(super) fn refusal(cause: io::Error, depth: u32) -> Error {
    match Errno::from_io_error(&cause) {
        Some(Errno::NOMEM) => Error::QueueFull { depth },
        _ => Error::system("post a request", cause),
    }
}

/// Checks that a queue of this domain and number of segments takes `buffers`, whole or not, and
/// that they hold at most `room` bytes. Lists them, and gives the list's length and their own.
#[inline(always)]
pub(super) fn describe(
    buffers: &Buffers,
    (domain, most, whole): (&Domain, u32, bool),
    room: u64,
    list: &mut [Segment; MAX_SEGMENTS],
) -> Result<(i32, u32)> {
    Error::check_range("the number of buffers", buffers.len() as u64, 0, most)?;
    let (mut count, mut length) = (0, 0);
    for buffer in buffers.iter() {
        if buffer.domain() != domain {
            return Err(Error::ForeignBuffer);
        }
        let segment = buffer.segment(whole);
        list[count] = segment;
        // Some devices read a length of 0 as 2 GiB.
        count += usize::from(segment.length != 0);
        length += u64::from(segment.length);
    }
    Error::check_range("the length of a request", length, 0, MAX_MESSAGE)?;
    Error::check_bounds(0, length, room)?;
    Ok((count as i32, length as u32))
}
