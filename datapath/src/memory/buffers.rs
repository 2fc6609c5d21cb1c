//! The scatter-gather list of one request.

use std::ops::{Deref, DerefMut};

use arrayvec::ArrayVec;

use super::Buffer;

/// The most buffers in one request.
pub const MAX_SEGMENTS: usize = 4;

/// The buffers of one request (its `sg_list`), in order, held without allocating.
///
/// It is made from a [`Buffer`], an array of them, or `()` for a request of no bytes.
#[derive(Debug, Default)]
#[doc(alias("sg_list", "ibv_sge"))]
pub struct Buffers(ArrayVec<Buffer, MAX_SEGMENTS>);

impl Buffers {
    /// Adds a buffer, or hands it back if there are [`MAX_SEGMENTS`] already.
    #[inline]
    pub fn push(&mut self, buffer: Buffer) -> Result<(), Buffer> {
        self.0.try_push(buffer).map_err(|full| full.element())
    }

    /// Removes the last buffer.
    #[inline]
    pub fn pop(&mut self) -> Option<Buffer> {
        self.0.pop()
    }
}

impl From<()> for Buffers {
    #[inline]
    fn from((): ()) -> Self {
        Self::default()
    }
}

impl From<Buffer> for Buffers {
    #[inline]
    fn from(buffer: Buffer) -> Self {
        let mut list = ArrayVec::new();
        list.push(buffer);
        Self(list)
    }
}

impl<const COUNT: usize> From<[Buffer; COUNT]> for Buffers {
    #[inline]
    fn from(buffers: [Buffer; COUNT]) -> Self {
        const { assert!(COUNT <= MAX_SEGMENTS, "a request takes at most MAX_SEGMENTS buffers") };
        Self(buffers.into_iter().collect())
    }
}

impl Deref for Buffers {
    type Target = [Buffer];

    #[inline]
    fn deref(&self) -> &[Buffer] {
        &self.0
    }
}

impl DerefMut for Buffers {
    #[inline]
    fn deref_mut(&mut self) -> &mut [Buffer] {
        &mut self.0
    }
}

impl IntoIterator for Buffers {
    type Item = Buffer;
    type IntoIter = IntoBuffers;

    #[inline]
    fn into_iter(self) -> IntoBuffers {
        IntoBuffers(self.0.into_iter())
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
