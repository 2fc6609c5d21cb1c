//! A circle of ready-made send requests, each with its buffer.

use std::ffi::c_int;
use std::num::NonZeroUsize;
use std::ops::{Deref, DerefMut};
use std::{fmt, ptr, slice};

use super::start;
use crate::queue_pair::send_queue::{ANYWHERE, request};
use crate::queue_pair::work_queue::Admitted;
use crate::seam::{MemoryTarget, Segment, SendRequest, opcode};
use crate::{Error, Kind, Remote, Result};

/// Its address is its request's ID. The request's `next` is the next place, except during a post.
#[repr(C)]
struct Place {
    request: SendRequest,
    segment: Segment,
}

/// In the circle's order: places after `retired` are posted, after `posted` drafted, and after
/// `newest` free. `retired` itself is left unused, to tell a full circle from an empty one.
pub(super) struct Sends {
    size: NonZeroUsize,
    retired: *mut Place,
    posted: *mut Place,
    newest: *mut Place,
    _places: Places,
}

/// A box that may move without ending the borrows of its content.
struct Places(*mut [Place]);

impl Drop for Places {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and the device reads requests only while they are posted.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

impl Sends {
    /// It takes one more segment than it is deep, and has no room until it is opened.
    pub fn new(segments: impl Iterator<Item = Segment>, size: NonZeroUsize) -> Self {
        let blank =
            request(Admitted { id: 0, segment_count: 1, length: 0 }, Kind::Send, ANYWHERE, 0);
        let places = segments.map(|segment| Place { request: blank, segment });
        let places: *mut [Place] = Box::into_raw(places.collect());
        let (first, count) = (places.cast::<Place>(), places.len());
        for index in 0..count {
            // SAFETY: both indices are within the box.
            unsafe {
                let place = first.add(index);
                (*place).request.id = place.addr() as u64;
                (*place).request.next = first.add((index + 1) % count).cast();
                (*place).request.segments = &raw const (*place).segment;
            }
        }
        let retired = first.wrapping_add(1 % count);
        Self { size, retired, posted: first, newest: first, _places: Places(places) }
    }

    /// Makes every place free. It is called once.
    #[inline]
    pub fn open(&mut self) {
        self.retired = self.newest;
    }

    #[inline]
    fn after(place: *mut Place) -> *mut Place {
        // SAFETY: we pass only our places, and the device writes to no request.
        unsafe { (*place).request.next }.cast_mut().cast()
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
        Draft { place: Self::after(self.newest), sends: self }
    }

    /// Gives `post` the list of what is drafted, if anything is. Whatever the outcome, it then
    /// counts as posted: a place that the device refused never completes, and so is never free.
    #[inline]
    pub fn hand_over(&mut self, post: impl FnOnce(*const SendRequest) -> c_int) -> c_int {
        if self.posted == self.newest {
            return 0;
        }
        let first = Self::after(std::mem::replace(&mut self.posted, self.newest));
        // SAFETY: `newest` is a drafted place, which only `post` reads meanwhile.
        unsafe {
            let link = &raw mut (*self.newest).request.next;
            let next = link.replace(ptr::null());
            let outcome = post(first.cast());
            link.write(next);
            outcome
        }
    }

    /// Frees the oldest place, if the request that has worked is its own.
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
    /// It is free.
    place: *mut Place,
}

impl Draft<'_> {
    /// Makes its first `length` bytes a message, which goes with the next submit.
    #[inline]
    pub fn send(self, length: usize) -> Result<()> {
        self.stage(length, opcode::SEND).map(drop)
    }

    /// Likewise, but they are written to the start of `to`.
    #[inline]
    pub fn write(self, length: usize, to: Remote) -> Result<()> {
        Error::check_bounds(0, length as u64, to.length())?;
        let place = self.stage(length, opcode::WRITE)?;
        // SAFETY: the place is drafted, and so still ours alone.
        unsafe {
            (*place).request.target.memory = MemoryTarget { address: to.address(), key: to.key() };
        }
        Ok(())
    }

    #[inline]
    fn stage(self, length: usize, opcode: u32) -> Result<*mut Place> {
        let Self { sends, place } = self;
        Error::check_bounds(0, length as u64, sends.size.get() as u64)?;
        // SAFETY: the place is free.
        unsafe {
            (*place).segment.length = length as u32;
            // Some devices read a length of 0 as 2 GiB.
            (*place).request.segment_count = (length != 0).into();
            (*place).request.opcode = opcode;
        }
        sends.newest = place;
        Ok(place)
    }
}

impl Deref for Draft<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped and initialised, and the device is done with a free place.
        unsafe { slice::from_raw_parts(start(&(*self.place).segment), self.sends.size.get()) }
    }
}

impl DerefMut for Draft<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { slice::from_raw_parts_mut(start(&(*self.place).segment), self.sends.size.get()) }
    }
}

impl fmt::Debug for Draft<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Draft({} bytes)", self.sends.size)
    }
}
