//! The work completions that one poll of the device has given, and the fast path that hands them
//! out. `polling.rs` describes when that path applies.

use std::ptr::{self, NonNull};

use ibcm_mad::Qpn;

use super::slot::placed;
use super::{Bell, Completion, Kind, Posted, PostedRing};
use crate::Buffer;
use crate::backend::{WorkCompletion, completion_flag, status};
use crate::engine::{DirectPoll, FETCH};
use crate::lock_free::empty_ring;

/// The completions that the device has given, and the queue pair that is expected to have the next.
pub(super) struct Fetched<T> {
    /// The completions from `next` up to `end`, within `all`, are still to be handed out.
    pub next: *const WorkCompletion,
    pub end: *const WorkCompletion,
    /// The queue pair that the fast path tries. It is `Current::none` whenever the completion queue
    /// has something else to do first.
    pub current: Current<T>,
    pub direct: DirectPoll,
    /// The array that the device fills. It is a leaked box, so that moving `self` leaves `next` and
    /// `end` valid.
    pub all: NonNull<[WorkCompletion; FETCH]>,
}

/// The rings of a connected queue pair of this completion queue.
pub(super) struct Current<T> {
    pub sends: NonNull<PostedRing<T>>,
    pub receives: NonNull<PostedRing<T>>,
    pub qpn: Qpn,
}

impl<T> Current<T> {
    /// Rings that are always empty. They stand for no queue pair, and spare each poll a check for
    /// that.
    pub fn none() -> Self {
        Self { sends: empty_ring(), receives: empty_ring(), qpn: Qpn(0) }
    }
}

// SAFETY: its pointers lead to what it or its completion queue owns.
unsafe impl<T: Send> Send for Fetched<T> {}
// SAFETY: a shared reference reaches no tag.
unsafe impl<T: Send> Sync for Fetched<T> {}

impl<T> Fetched<T> {
    pub fn new(bell: &Bell) -> Self {
        let all = NonNull::from(Box::leak(Box::default()));
        let (next, direct) = (all.as_ptr() as _, DirectPoll::new(bell.device(), bell.queue()));
        Self { next, end: next, current: Current::none(), direct, all }
    }

    #[inline(always)]
    pub fn all(&mut self) -> &mut [WorkCompletion; FETCH] {
        // SAFETY: we own it, and the result borrows us.
        unsafe { self.all.as_mut() }
    }

    #[inline(always)]
    pub fn set_count(&mut self, count: usize) {
        self.next = self.all.as_ptr().cast_const().cast();
        self.end = self.next.wrapping_add(count);
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.next == self.end
    }

    #[inline(always)]
    pub fn peek(&self) -> Option<&WorkCompletion> {
        // SAFETY: it is before `end`, and so within `all`.
        (!self.is_empty()).then(|| unsafe { &*self.next })
    }

    /// Passes the completion that `peek` has given.
    #[inline(always)]
    pub fn advance(&mut self) {
        self.next = self.next.wrapping_add(1);
    }

    /// The fast path: ends the request of `work`, if that is a success of the current queue pair's
    /// oldest request, has one buffer, and has invalidated no key.
    #[inline(always)]
    pub fn take_usual(&self, work: &WorkCompletion) -> Option<Completion<T>> {
        let current = &self.current;
        if work.status != status::SUCCESS {
            return None;
        }
        // SAFETY: a queue pair stops being current before its completion queue lets go of it.
        let pop = |ring: NonNull<PostedRing<T>>| pop_plain(unsafe { ring.as_ref() }, work);
        Some(if let Some((tag, buffer, kind)) = pop(current.sends) {
            let length = buffer.len() as u32;
            Completion::new(tag, kind, current.qpn, buffer.into(), Ok(length))
        } else if work.flags & completion_flag::INVALIDATED == 0 {
            let (tag, mut buffer, _) = pop(current.receives)?;
            buffer.set_received(placed(work));
            Completion::of_receive(tag, current.qpn, buffer.into(), work)
        } else {
            return None;
        })
    }
}

/// Takes a ring's oldest request, if it is a plain one and `work` is its completion.
#[inline(always)]
fn pop_plain<T>(ring: &PostedRing<T>, work: &WorkCompletion) -> Option<(T, Buffer, Kind)> {
    let oldest = ring.oldest()?;
    if oldest.id() != work.id {
        return None;
    }
    // SAFETY: the device took this request, so it is not retracted, and has finished with it.
    unsafe {
        ring.pop_if(oldest, |posted| match posted {
            Posted::Plain { tag, buffer, kind } => Some((ptr::read(tag), ptr::read(buffer), *kind)),
            Posted::Other(_) => None,
        })
    }
}

impl<T> Drop for Fetched<T> {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and the device writes to it only during a poll.
        drop(unsafe { Box::from_raw(self.all.as_ptr()) });
    }
}
