//! The scatter-gather list of one request.
//!
//! Most lists have one buffer. The compiler keeps such a list in registers only if no inlined code
//! indexes it by a variable or takes its address, so longer ones move by value to cold functions.

use std::mem;
use std::ops::{Deref, DerefMut};

use arrayvec::ArrayVec;

use super::{Buffer, DmabufBuffer};

/// The most buffers in one request.
pub const MAX_SEGMENTS: usize = 4;

type List = ArrayVec<Buffer, MAX_SEGMENTS>;

/// The buffers of one request (its `sg_list`), in order, held without allocating.
///
/// It is made from a [`Buffer`], an array of them, or `()` for a request of no bytes. It may end in
/// one [`DmabufBuffer`], which is no part of its slice or of its iterator.
#[derive(Debug, Default)]
#[doc(alias("sg_list", "ibv_sge"))]
pub struct Buffers {
    list: List,
    dmabuf: Option<DmabufBuffer>,
}

impl Buffers {
    /// Adds a buffer, or hands it back if there are [`MAX_SEGMENTS`] already.
    #[inline]
    pub fn push(&mut self, buffer: Buffer) -> Result<(), Buffer> {
        self.list.try_push(buffer).map_err(|full| full.element())
    }

    /// Removes the last buffer.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<Buffer> {
        #[cold]
        #[inline(never)]
        fn pop_any(mut list: List) -> (Option<Buffer>, List) {
            (list.pop(), list)
        }
        match self.list.len() {
            1 => self.list.pop(),
            0 => None,
            _ => {
                let (last, rest) = pop_any(mem::take(&mut self.list));
                mem::forget(mem::replace(&mut self.list, rest));
                last
            }
        }
    }

    /// Removes the buffer that is in a dma-buf, if it has one.
    pub fn take_dmabuf(&mut self) -> Option<DmabufBuffer> {
        self.dmabuf.take()
    }

    /// Removes its buffer, if it has only one and `is_fit` holds for that.
    #[inline(always)]
    pub(crate) fn take_only(&mut self, is_fit: impl FnOnce(&Buffer) -> bool) -> Option<Buffer> {
        let is_only = self.list.len() == 1 && self.dmabuf.is_none();
        if is_only && is_fit(&self.list[0]) { self.list.pop() } else { None }
    }

    /// Moves its buffers out, for a call that would otherwise take the address of this list.
    #[inline(always)]
    pub(crate) fn take_all(&mut self) -> Self {
        Self { list: mem::take(&mut self.list), dmabuf: self.dmabuf.take() }
    }

    /// Every buffer, with the one in a dma-buf, whose bytes must not be touched.
    #[inline]
    pub(crate) fn all(&self) -> impl Iterator<Item = &Buffer> {
        self.list.iter().chain(self.dmabuf.as_ref().map(|dmabuf| &dmabuf.0))
    }

    /// Every buffer, on the terms of [`all`](Self::all).
    #[inline]
    pub(crate) fn all_mut(&mut self) -> impl Iterator<Item = &mut Buffer> {
        self.list.iter_mut().chain(self.dmabuf.as_mut().map(|dmabuf| &mut dmabuf.0))
    }
}

impl Drop for Buffers {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn drop_all(_: List) {}
        if !self.list.is_empty() {
            drop_all(mem::take(&mut self.list));
        }
    }
}

impl From<()> for Buffers {
    #[inline(always)]
    fn from((): ()) -> Self {
        Self::default()
    }
}

impl From<Buffer> for Buffers {
    #[inline(always)]
    fn from(buffer: Buffer) -> Self {
        let mut list = List::new();
        list.push(buffer);
        Self { list, dmabuf: None }
    }
}

impl<const COUNT: usize> From<[Buffer; COUNT]> for Buffers {
    #[inline]
    fn from(buffers: [Buffer; COUNT]) -> Self {
        const { assert!(COUNT <= MAX_SEGMENTS, "a request takes at most MAX_SEGMENTS buffers") };
        Self { list: buffers.into_iter().collect(), dmabuf: None }
    }
}

impl From<DmabufBuffer> for Buffers {
    fn from(buffer: DmabufBuffer) -> Self {
        Self { list: List::new(), dmabuf: Some(buffer) }
    }
}

/// A header in the host's memory, and its data in a dma-buf.
impl From<(Buffer, DmabufBuffer)> for Buffers {
    fn from((header, data): (Buffer, DmabufBuffer)) -> Self {
        Self { list: [header].into_iter().collect(), dmabuf: Some(data) }
    }
}

impl Deref for Buffers {
    type Target = [Buffer];

    #[inline]
    fn deref(&self) -> &[Buffer] {
        &self.list
    }
}

impl DerefMut for Buffers {
    #[inline]
    fn deref_mut(&mut self) -> &mut [Buffer] {
        &mut self.list
    }
}

impl IntoIterator for Buffers {
    type Item = Buffer;
    type IntoIter = IntoBuffers;

    #[inline]
    fn into_iter(mut self) -> IntoBuffers {
        IntoBuffers(mem::take(&mut self.list).into_iter())
    }
}

/// Takes [`Buffers`] apart, in order.
#[derive(Debug)]
pub struct IntoBuffers(arrayvec::IntoIter<Buffer, MAX_SEGMENTS>);

impl Iterator for IntoBuffers {
    type Item = Buffer;

    #[inline]
    fn next(&mut self) -> Option<Buffer> {
        self.0.next()
    }
}
