//! The buffers of one request. A post takes them, and its completion hands them back.
//!
//! Most lists have one buffer. The compiler keeps such a list in registers only if no inlined code
//! indexes it by a variable or takes its address. The list is therefore an enum and not an array,
//! and cold functions take it by value.

use std::mem::{self, ManuallyDrop};
use std::ops::{Deref, DerefMut};
use std::{fmt, slice};

use super::{Buffer, DmabufBuffer};
use crate::cold::unusual;

/// The most buffers in one request.
pub const MAX_SEGMENTS: usize = 4;

/// The buffers of one request (its `sg_list`), in order, held without allocating.
///
/// It is made from a [`Buffer`], an array of them, or `()` for a request of no bytes. It may
/// instead hold a [`DmabufBuffer`], alone or after one ordinary buffer. Its slice and its iterator
/// leave the `DmabufBuffer` out; [`take_dmabuf`](Self::take_dmabuf) returns it.
///
/// ```
/// # use ibcm_datapath::*;
/// # fn run(header: Buffer, body: Buffer) {
/// let mut list = Buffers::from([header, body]);
/// let length: usize = list.iter().map(|buffer| buffer.len()).sum();
/// let body = list.pop();
/// # }
/// ```
#[derive(Default)]
#[doc(alias("sg_list", "ibv_sge"))]
pub struct Buffers(ManuallyDrop<List>);

#[derive(Default)]
enum List {
    #[default]
    Empty,
    One(Buffer),
    Two([Buffer; 2]),
    Three([Buffer; 3]),
    Four([Buffer; MAX_SEGMENTS]),
    /// One buffer in a dma-buf.
    Dmabuf([Buffer; 1]),
    /// An ordinary buffer, and then one in a dma-buf.
    OneAndDmabuf([Buffer; 2]),
}

impl Buffers {
    #[inline(always)]
    fn new(list: List) -> Self {
        Self(ManuallyDrop::new(list))
    }

    /// Passes the list to `change` by value, and keeps the list that it returns.
    #[inline(always)]
    fn change<R>(&mut self, change: impl FnOnce(List) -> (List, R)) -> R {
        let (list, result) = change(mem::take(&mut self.0));
        self.0 = ManuallyDrop::new(list);
        result
    }

    /// Adds a buffer at the end, or ahead of a dma-buf buffer.
    ///
    /// # Errors
    ///
    /// It hands the buffer back if the list already has [`MAX_SEGMENTS`] buffers, or has one ahead
    /// of a dma-buf buffer.
    #[inline]
    pub fn push(&mut self, new: Buffer) -> Result<(), Buffer> {
        self.change(|list| match list {
            List::Empty => (List::One(new), Ok(())),
            List::One(a) => (List::Two([a, new]), Ok(())),
            List::Two([a, b]) => (List::Three([a, b, new]), Ok(())),
            List::Three([a, b, c]) => (List::Four([a, b, c, new]), Ok(())),
            List::Dmabuf([data]) => (List::OneAndDmabuf([new, data]), Ok(())),
            full => (full, Err(new)),
        })
    }

    /// Removes the last buffer.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<Buffer> {
        let (rest, last) = match mem::take(&mut *self.0) {
            List::Empty => return None,
            List::One(a) => return Some(a),
            List::Two([a, b]) => (List::One(a), Some(b)),
            List::Three([a, b, c]) => (List::Two([a, b]), Some(c)),
            List::Four([a, b, c, d]) => (List::Three([a, b, c]), Some(d)),
            List::Dmabuf([data]) => (List::Dmabuf([data]), None),
            List::OneAndDmabuf([a, data]) => (List::Dmabuf([data]), Some(a)),
        };
        unusual();
        self.0 = ManuallyDrop::new(rest);
        last
    }

    /// Removes the buffer that is in a dma-buf, if it has one.
    pub fn take_dmabuf(&mut self) -> Option<DmabufBuffer> {
        self.change(|list| match list {
            List::Dmabuf([data]) => (List::Empty, Some(DmabufBuffer(data))),
            List::OneAndDmabuf([a, data]) => (List::One(a), Some(DmabufBuffer(data))),
            other => (other, None),
        })
    }

    /// Removes its buffer, if it has only one and `is_fit` holds for that.
    #[inline(always)]
    pub(crate) fn take_only(&mut self, is_fit: impl FnOnce(&Buffer) -> bool) -> Option<Buffer> {
        match &*self.0 {
            List::One(only) if is_fit(only) => self.pop(),
            _ => None,
        }
    }

    /// Every buffer, with the one in a dma-buf, whose bytes must not be touched.
    #[inline]
    pub(crate) fn all(&self) -> &[Buffer] {
        match &*self.0 {
            List::Empty => &[],
            List::One(only) | List::Dmabuf([only]) => slice::from_ref(only),
            List::Two(all) | List::OneAndDmabuf(all) => all,
            List::Three(all) => all,
            List::Four(all) => all,
        }
    }

    /// Every buffer, with the one in a dma-buf, whose bytes must not be touched.
    #[inline]
    pub(crate) fn all_mut(&mut self) -> &mut [Buffer] {
        match &mut *self.0 {
            List::Empty => &mut [],
            List::One(only) | List::Dmabuf([only]) => slice::from_mut(only),
            List::Two(all) | List::OneAndDmabuf(all) => all,
            List::Three(all) => all,
            List::Four(all) => all,
        }
    }

    /// How many of the buffers are not in a dma-buf.
    #[inline]
    fn visible(&self) -> usize {
        self.all().len() - usize::from(matches!(*self.0, List::Dmabuf(_) | List::OneAndDmabuf(_)))
    }
}

impl Drop for Buffers {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn drop_list(_: List) {}
        if !matches!(*self.0, List::Empty) {
            drop_list(mem::take(&mut self.0));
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
        Self::new(List::One(buffer))
    }
}

impl<const COUNT: usize> From<[Buffer; COUNT]> for Buffers {
    #[inline]
    fn from(buffers: [Buffer; COUNT]) -> Self {
        const { assert!(COUNT <= MAX_SEGMENTS, "a request takes at most MAX_SEGMENTS buffers") };
        let mut list = Self::default();
        buffers.into_iter().for_each(|buffer| list.push(buffer).expect("they all fit"));
        list
    }
}

impl From<DmabufBuffer> for Buffers {
    fn from(buffer: DmabufBuffer) -> Self {
        Self::new(List::Dmabuf([buffer.0]))
    }
}

/// A header in the host's memory, and its data in a dma-buf.
impl From<(Buffer, DmabufBuffer)> for Buffers {
    fn from((header, data): (Buffer, DmabufBuffer)) -> Self {
        Self::new(List::OneAndDmabuf([header, data.0]))
    }
}

impl fmt::Debug for Buffers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Buffers").field(&self.all()).finish()
    }
}

impl Deref for Buffers {
    type Target = [Buffer];

    #[inline]
    fn deref(&self) -> &[Buffer] {
        &self.all()[..self.visible()]
    }
}

impl DerefMut for Buffers {
    #[inline]
    fn deref_mut(&mut self) -> &mut [Buffer] {
        let visible = self.visible();
        &mut self.all_mut()[..visible]
    }
}

impl IntoIterator for Buffers {
    type Item = Buffer;
    type IntoIter = IntoBuffers;

    #[inline]
    fn into_iter(mut self) -> IntoBuffers {
        self.reverse();
        IntoBuffers(self)
    }
}

/// Takes [`Buffers`] apart, in order.
#[derive(Debug)]
pub struct IntoBuffers(Buffers);

impl Iterator for IntoBuffers {
    type Item = Buffer;

    #[inline]
    fn next(&mut self) -> Option<Buffer> {
        self.0.pop()
    }
}
