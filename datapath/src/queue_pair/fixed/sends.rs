//! A ring of prebuilt send requests, each with its buffer.

use std::ffi::c_int;
use std::num::NonZeroUsize;
use std::ops::{Deref, DerefMut};
use std::{fmt, ptr, slice};

use crate::backend::{MemoryTarget, Segment, SendRequest, opcode};
use crate::queue_pair::send_queue::{NO_REMOTE, request};
use crate::queue_pair::work_queue::Validated;
use crate::{Error, Kind, Remote, Result};

/// Its address is its request's ID. The request's `next` is the next slot, except during a post.
#[repr(C)]
struct SendSlot {
    request: SendRequest,
    segment: Segment,
}

/// In the ring's order: slots after `retired` are posted, after `posted` drafted, and after
/// `newest` free. `retired` itself is left unused, to tell a full ring from an empty one.
pub(super) struct Sends {
    size: NonZeroUsize,
    retired: *mut SendSlot,
    posted: *mut SendSlot,
    newest: *mut SendSlot,
    _slots: SendSlots,
}

/// A box that may move without ending the borrows of its content.
struct SendSlots(*mut [SendSlot]);

impl Drop for SendSlots {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and the device reads requests only while they are posted.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

impl Sends {
    /// It takes one more segment than it is deep, and has no room until it is opened.
    pub fn new(segments: impl Iterator<Item = Segment>, size: NonZeroUsize) -> Self {
        let blank =
            request(Validated { id: 0, segment_count: 1, length: 0 }, Kind::Send, NO_REMOTE, 0);
        let slots = segments.map(|segment| SendSlot { request: blank, segment });
        let slots: *mut [SendSlot] = Box::into_raw(slots.collect());
        let (first, count) = (slots.cast::<SendSlot>(), slots.len());
        for index in 0..count {
            // SAFETY: both indices are within the box.
            unsafe {
                let slot = first.add(index);
                (*slot).request.id = slot.addr() as u64;
                (*slot).request.next = first.add((index + 1) % count).cast();
                (*slot).request.segments = &raw const (*slot).segment;
            }
        }
        let retired = first.wrapping_add(1 % count);
        Self { size, retired, posted: first, newest: first, _slots: SendSlots(slots) }
    }

    /// Makes every slot free. It is called once.
    #[inline]
    pub fn open(&mut self) {
        self.retired = self.newest;
    }

    #[inline]
    fn after(slot: *mut SendSlot) -> *mut SendSlot {
        // SAFETY: we pass only our slots, and the device writes to no request.
        unsafe { (*slot).request.next }.cast_mut().cast()
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        Self::after(self.newest) == self.retired
    }

    /// # Safety
    ///
    /// It is not full, and the segments' memory outlives the draft.
    #[inline]
    pub unsafe fn draft(&mut self) -> Draft<'_> {
        Draft { slot: Self::after(self.newest), sends: self }
    }

    /// Gives `post` the list of what is drafted, if anything is. Whatever the outcome, it then
    /// counts as posted: a slot that the device refused never completes, and so is never free.
    #[inline]
    pub fn post_drafted(&mut self, post: impl FnOnce(*const SendRequest) -> c_int) -> c_int {
        if self.posted == self.newest {
            return 0;
        }
        let first = Self::after(std::mem::replace(&mut self.posted, self.newest));
        // SAFETY: `newest` is a drafted slot, which only `post` reads meanwhile.
        unsafe {
            let link = &raw mut (*self.newest).request.next;
            let next = link.replace(ptr::null());
            let outcome = post(first.cast());
            link.write(next);
            outcome
        }
    }

    /// Frees the oldest slot, if the request that has worked is its own.
    #[inline]
    pub fn retire(&mut self, id: u64) -> bool {
        let oldest = Self::after(self.retired);
        let is_oldest = id == oldest.addr() as u64;
        if is_oldest {
            self.retired = oldest;
        }
        is_oldest
    }
}

/// The next send buffer of a [`FixedQueuePair`](crate::FixedQueuePair). It dereferences to all its
/// bytes, which are as their last use left them. Dropping it sends nothing.
pub struct Draft<'a> {
    sends: &'a mut Sends,
    /// A free slot.
    slot: *mut SendSlot,
}

impl Draft<'_> {
    /// Makes its first `length` bytes a message, which goes with the next submit.
    #[inline]
    pub fn send(self, length: usize) -> Result<()> {
        self.stage(length, opcode::SEND).map(drop)
    }

    /// Makes its first `length` bytes a write to the start of `to`, which goes with the next
    /// submit.
    #[inline]
    pub fn write(self, length: usize, to: Remote) -> Result<()> {
        Error::check_bounds(0, length as u64, to.length())?;
        let slot = self.stage(length, opcode::WRITE)?;
        // SAFETY: the slot is drafted, and so still ours alone.
        unsafe {
            (*slot).request.target.memory = MemoryTarget { address: to.address(), key: to.key() };
        }
        Ok(())
    }

    #[inline]
    fn stage(self, length: usize, opcode: u32) -> Result<*mut SendSlot> {
        let Self { sends, slot } = self;
        Error::check_bounds(0, length as u64, sends.size.get() as u64)?;
        // SAFETY: the slot is free.
        unsafe {
            (*slot).segment.length = length as u32;
            // Some devices read a length of 0 as 2 GiB.
            (*slot).request.segment_count = (length != 0).into();
            (*slot).request.opcode = opcode;
        }
        sends.newest = slot;
        Ok(slot)
    }
}

impl Deref for Draft<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped and initialised, and the device is done with a free slot.
        unsafe { slice::from_raw_parts((*self.slot).segment.start(), self.sends.size.get()) }
    }
}

impl DerefMut for Draft<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { slice::from_raw_parts_mut((*self.slot).segment.start(), self.sends.size.get()) }
    }
}

impl fmt::Debug for Draft<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Draft({} bytes)", self.sends.size)
    }
}
