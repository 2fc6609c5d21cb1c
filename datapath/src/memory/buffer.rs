//! `Buffer`, and the state that it shares with its `Pool`. The pool's methods are in `pool.rs`.
//!
//! A buffer is one pointer, to a header whose scatter-gather element is ready to post. The pool
//! owns the headers. While a buffer is in use, its header keeps the pool alive.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut, Index, IndexMut};
use std::ptr::NonNull;
use std::slice::SliceIndex;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::{fmt, mem, slice};

use crossbeam_queue::ArrayQueue;

use super::Region;
use crate::backend::Segment;
use crate::lock_free::{Share, Written};
use crate::{Domain, Error, Result};

/// Buffers of one size in one memory region (`ibv_mr`). Any thread may take and drop them,
/// without a lock.
///
/// ```
/// # use ibcm_datapath::*;
/// # fn run(domain: &Domain) -> Result<()> {
/// let pool = domain.pool(2, 4096)?;
/// let buffer = pool.take()?;
/// assert_eq!(pool.available(), 1);
/// drop(buffer);
/// assert_eq!(pool.available(), 2);
/// # Ok(())
/// # }
/// ```
#[doc(alias("ibv_mr", "mr", "ibv_dereg_mr", "rdma_dereg_mr"))]
#[derive(Clone)]
pub struct Pool(pub(super) Arc<Shared>);

pub(super) struct Shared {
    /// `None` only while the pool is being dropped.
    pub region: Option<Region>,
    pub size: u32,
    /// Each index is either here or in one `Buffer`.
    pub free: ArrayQueue<u32>,
    pub headers: Box<[UnsafeCell<Header>]>,
    /// Whether `take` zeroes what the buffer's last user wrote.
    pub clears: AtomicBool,
    pub drops_on_worker: AtomicBool,
}

// SAFETY: only whoever has taken an index from `free` touches that header.
unsafe impl Sync for Shared {}

/// The state of one buffer. Each header has a cache line to itself, as the buffers of one pool are
/// used on different threads.
#[repr(align(64))]
pub(super) struct Header {
    /// The buffer's address, current length and local key.
    pub segment: Segment,
    /// The [`Domain::id`] of its region.
    domain: usize,
    pub capacity: u32,
    /// How many bytes from the start may have been written since the buffer was cleared.
    pub written: u32,
    /// Set while the buffer is posted as a receive, which may fill all of it.
    pub is_receiving: bool,
    /// `None` while it is free in its pool.
    pub source: Option<Source>,
}

/// Where a buffer's bytes go when it is dropped.
pub(super) enum Source {
    /// To this index of a pool, which has the header.
    Pool(Pool, u32),
    /// To the buffer that it is a part of. The header is a box.
    Part(Share<Buffer>),
}

impl Header {
    pub fn new(segment: Segment, domain: &Domain) -> Self {
        let (domain, capacity) = (domain.id(), segment.length);
        Self { segment, domain, capacity, written: 0, is_receiving: false, source: None }
    }

    /// How many of its bytes need clearing.
    #[inline]
    pub fn dirty(&self) -> u32 {
        if self.is_receiving { self.capacity } else { self.written }
    }
}

/// Registered bytes with one owner: the program, or the queue that it was posted to.
///
/// It dereferences to its first `len()` bytes. A send or write carries those, and a read fills
/// them; a receive offers the whole capacity, and sets the length when it completes.
///
/// ```
/// # use ibcm_datapath::*;
/// # fn run(pool: &Pool) -> Result<()> {
/// let mut buffer = pool.take()?;
/// buffer.fill_from(b"headbody")?;
/// let body = buffer.split_off(4)?;
/// assert_eq!((&buffer[..], &body[..]), (&b"head"[..], &b"body"[..]));
/// # Ok(())
/// # }
/// ```
pub struct Buffer(NonNull<Header>);

// SAFETY: it alone reaches its header and its bytes, and changes them only through `&mut self`.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// # Safety
    ///
    /// The header has a source, and it and its bytes are the new buffer's alone.
    #[inline]
    pub(super) unsafe fn new(header: NonNull<Header>) -> Self {
        Self(header)
    }

    /// Its length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.header().segment.length as usize
    }

    /// Whether its length is 0.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The most bytes that it holds.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.header().capacity as usize
    }

    /// Sets the length, up to the capacity, and changes no byte.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] if `length` is more than the capacity.
    #[inline]
    pub fn set_len(&mut self, length: usize) -> Result<()> {
        Error::check_bounds(0, length as u64, self.capacity() as u64)?;
        self.header_mut().segment.length = length as u32;
        Ok(())
    }

    /// Copies `bytes` to the start of the buffer, and makes their length its length.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] if they are more than the capacity. The buffer is then unchanged.
    #[inline]
    pub fn fill_from(&mut self, bytes: &[u8]) -> Result<()> {
        self.set_len(bytes.len())?;
        self.copy_from_slice(bytes);
        Ok(())
    }

    /// Keeps the first `at` bytes of its capacity, and returns the rest as a buffer that can be
    /// posted on its own. The length is divided at the same place. The bytes go back to their pool
    /// when the last part is dropped.
    ///
    /// It copies no byte, but allocates for each part.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] if `at` is more than the capacity.
    pub fn split_off(&mut self, at: usize) -> Result<Self> {
        Error::check_bounds(0, at as u64, self.capacity() as u64)?;
        let (at, Header { segment, capacity, .. }) = (at as u32, self.header());
        let front = Segment { length: segment.length.min(at), ..*segment };
        let address = segment.address + u64::from(at);
        let back = Segment { address, length: segment.length - front.length, ..*segment };
        let (rest, dirty) = (capacity - at, self.header().dirty());
        let mut parts = [(front, at), (back, rest)].map(|(segment, capacity)| {
            Box::new(Header { segment, capacity, ..Header::new(segment, self.domain()) })
        });
        parts[0].written = dirty.min(at);
        parts[1].written = dirty - parts[0].written;
        // Parts of a part share the original buffer, and do not nest.
        let known = match &self.header().source {
            Some(Source::Part(whole)) => Some(whole.clone()),
            _ => None,
        };
        let [front, mut back] = parts.map(|header| Self(Box::leak(header).into()));
        let before = mem::replace(self, front);
        let whole = known.unwrap_or_else(|| Share::new(before));
        self.header_mut().source = Some(Source::Part(whole.clone()));
        back.header_mut().source = Some(Source::Part(whole));
        Ok(back)
    }

    /// Returns the first `at` bytes of its capacity as a buffer that can be posted on its own, and
    /// keeps the rest. It is the mirror image of [`split_off`](Self::split_off).
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] if `at` is more than the capacity.
    pub fn split_to(&mut self, at: usize) -> Result<Self> {
        let back = self.split_off(at)?;
        Ok(mem::replace(self, back))
    }

    /// The domain whose queue pairs take it.
    pub fn domain(&self) -> &Domain {
        self.region().domain()
    }

    /// The pool that it goes back to.
    pub fn pool(&self) -> Pool {
        self.own_pool().clone()
    }

    fn own_pool(&self) -> &Pool {
        match self.header().source.as_ref().expect("only a free buffer has no source") {
            Source::Pool(pool, _) => pool,
            Source::Part(share) => share.whole().own_pool(),
        }
    }

    pub(crate) fn region(&self) -> &Region {
        self.own_pool().region()
    }

    /// Whether it is of the domain with this [`id`](Domain::id).
    #[inline(always)]
    pub(crate) fn is_of(&self, domain: usize) -> bool {
        self.header().domain == domain
    }

    /// What a send, write or read posts.
    #[inline(always)]
    pub(crate) fn segment(&self) -> &Segment {
        &self.header().segment
    }

    /// What a receive posts.
    #[inline(always)]
    pub(crate) fn whole_segment(&self) -> Segment {
        Segment { length: self.header().capacity, ..*self.segment() }
    }

    /// Notes that the device or a peer may write all of its length.
    #[inline(always)]
    pub(crate) fn note_filled(&mut self) {
        self.note_written(self.segment().length);
    }

    #[inline(always)]
    pub(crate) fn begin_receive(&mut self) {
        self.header_mut().is_receiving = true;
    }

    /// Takes as its length as much of `received` as it holds, and returns the rest.
    #[inline(always)]
    pub(crate) fn set_received(&mut self, received: u32) -> u32 {
        let header = self.header_mut();
        (header.segment.length, header.is_receiving) = (received.min(header.capacity), false);
        self.note_filled();
        received - self.segment().length
    }

    /// Empties the buffer after a failed receive. That may have written any part of its message, so
    /// the whole capacity will be cleared.
    pub(crate) fn set_failed(&mut self) {
        self.set_received(u32::MAX);
        self.header_mut().segment.length = 0;
    }

    #[inline(always)]
    fn header(&self) -> &Header {
        // SAFETY: the header is this buffer's alone, and its source keeps it alive.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    fn header_mut(&mut self) -> &mut Header {
        // SAFETY: as in `header`.
        unsafe { self.0.as_mut() }
    }
}

impl Written for Buffer {
    #[inline(always)]
    fn note_written(&mut self, count: u32) {
        if count > self.header().written {
            self.header_mut().written = count;
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped, initialised and this buffer's alone. The device touches
        // them only while a queue owns the buffer, and a queue never looks inside.
        unsafe { slice::from_raw_parts(self.segment().start(), self.len()) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self[..]
    }
}

impl<I: SliceIndex<[u8]>> Index<I> for Buffer {
    type Output = I::Output;

    #[inline]
    fn index(&self, index: I) -> &I::Output {
        &(**self)[index]
    }
}

/// Writing through an index marks only the bytes up to the end of the range as written, so the pool
/// clears no more than those for the next user.
impl<I: SliceIndex<[u8]>> IndexMut<I> for Buffer {
    #[inline]
    fn index_mut(&mut self, index: I) -> &mut I::Output {
        let start = self.segment().start();
        // SAFETY: as in `deref`.
        let part = &mut unsafe { slice::from_raw_parts_mut(start, self.len()) }[index];
        let offset = std::ptr::from_mut(part).addr() - start.addr();
        self.note_written((offset + size_of_val(part)) as u32);
        part
    }
}

impl Drop for Buffer {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: this is the buffer's last use.
        unsafe { release(self.0) }
    }
}

/// Returns a dropped buffer's bytes to their source. It takes the header and not the buffer, so
/// that the caller's buffer can stay in a register.
///
/// # Safety
///
/// The header is that of a buffer that is not used again.
#[inline(never)]
unsafe fn release(mut header: NonNull<Header>) {
    // SAFETY: the header is ours until its source has it back.
    match unsafe { header.as_mut() }.source.take() {
        Some(Source::Pool(pool, index)) => pool.put(index),
        Some(Source::Part(share)) => {
            // SAFETY: a part's header is a box.
            let part = unsafe { Box::from_raw(header.as_ptr()) };
            let offset = (part.segment.address - share.whole().segment().address) as u32;
            share.release(if part.dirty() == 0 { 0 } else { offset + part.dirty() });
        }
        None => {}
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} of {} bytes)", self.len(), self.capacity())
    }
}
