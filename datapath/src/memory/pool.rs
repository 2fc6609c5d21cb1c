//! Buffers, and the pools that they come from and go back to.

use std::ops::{Deref, DerefMut, Index, IndexMut};
use std::slice::SliceIndex;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::{fmt, slice};

use crossbeam_queue::ArrayQueue;
use ibcm_mad::Access;

use super::{MAX_MESSAGE, Memory, Region};
use crate::backend::{Segment, Sharing};
use crate::{Domain, Error, Result};

/// No two buffers share a cache line.
const ALIGNMENT: usize = 64;
/// Set in a buffer's count of written bytes while it is a receive, which may fill all of it.
const RECEIVING: u64 = 1 << 32;
/// That count for the program's own memory, until its first user has it.
const FIRST_CONTENTS: u64 = u64::MAX;

/// Buffers of one size in one memory region (`ibv_mr`). Any thread may take and drop them,
/// without a lock.
#[doc(alias("ibv_mr", "mr"))]
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    region: Region,
    size: u32,
    stride: usize,
    /// Each index is either here or in one `Buffer`.
    free: ArrayQueue<u32>,
    /// How far each buffer may have been written. Only its owner touches that.
    written: Box<[AtomicU64]>,
    clears: AtomicBool,
}

impl Domain {
    /// Registers `count` zeroed buffers of `size` bytes, as one region that no peer can reach.
    #[doc(alias = "ibv_reg_mr")]
    #[inline(never)]
    pub fn pool(&self, count: usize, size: usize) -> Result<Pool> {
        Pool::check(count, size)?;
        let stride = size.next_multiple_of(ALIGNMENT);
        Pool::register(self, Memory::zeroed(stride.saturating_mul(count))?, size, stride)
    }

    /// Registers your own memory as a pool that no peer can reach, cut into as many buffers of
    /// `size` bytes as fit. Each keeps its contents for its first user, and is
    /// [cleared](Pool::take) only when it is taken again.
    #[inline(never)]
    pub fn pool_in(&self, memory: Memory, size: usize) -> Result<Pool> {
        Pool::check(memory.len() / size.max(1), size)?;
        let pool = Pool::register(self, memory, size, size)?;
        pool.0.written.iter().for_each(|written| written.store(FIRST_CONTENTS, Relaxed));
        Ok(pool)
    }

    /// Registers one zeroed buffer, as a region of its own. A pool is far cheaper for many.
    pub fn buffer(&self, size: usize) -> Result<Buffer> {
        self.pool(1, size)?.take()
    }
}

impl Pool {
    fn check(count: usize, size: usize) -> Result<()> {
        Error::check_range("the size of a buffer", size as u64, 1, MAX_MESSAGE)?;
        Error::check_range("the number of buffers", count as u64, 1, 1 << 24)
    }

    fn register(domain: &Domain, memory: Memory, size: usize, stride: usize) -> Result<Self> {
        let count = memory.len() / stride;
        let region = Region::new(domain, memory, Access::empty(), Sharing::Exclusive)?;
        let (free, clears) = (ArrayQueue::new(count), true.into());
        let written = (0..count).map(|_| AtomicU64::new(0)).collect();
        let pool = Shared { region, size: size as u32, stride, free, written, clears };
        (0..count as u32).for_each(|index| pool.put(index));
        Ok(Self(Arc::new(pool)))
    }

    /// Takes a buffer, at its full length. Whatever an earlier user may have written is zeroed
    /// first, so [`fill_from`](Buffer::fill_from) and `buffer[..n]` keep small messages cheap.
    #[inline]
    pub fn take(&self) -> Result<Buffer> {
        self.domain().device().require_own("take a buffer")?;
        let index = self.0.free.pop().ok_or_else(|| Error::PoolEmpty { count: self.count() })?;
        let buffer = Buffer { pool: self.0.clone(), index, length: self.0.size };
        let written = buffer.written().load(Relaxed);
        if written == FIRST_CONTENTS {
            buffer.written().store(self.0.size.into(), Relaxed);
        } else if written > 0 && self.0.clears.load(Relaxed) {
            let written = written.min(self.0.size.into());
            // SAFETY: the bytes are within the buffer, which is ours alone.
            unsafe { buffer.start().write_bytes(0, written as usize) };
            buffer.written().store(0, Relaxed);
        }
        Ok(buffer)
    }

    /// Has [`take`](Self::take) leave a buffer as its last user did, for all clones too. It suits a
    /// pool whose users trust each other, or always fill what they send.
    #[must_use]
    pub fn without_clearing(self) -> Self {
        self.0.clears.store(false, Relaxed);
        self
    }

    /// How many buffers it was made with.
    pub fn count(&self) -> usize {
        self.0.free.capacity()
    }

    /// How many buffers are free just now.
    pub fn available(&self) -> usize {
        self.0.free.len()
    }

    /// The capacity of each buffer.
    pub fn buffer_size(&self) -> usize {
        self.0.size as usize
    }

    /// The domain whose queue pairs take its buffers.
    pub fn domain(&self) -> &Domain {
        self.0.region.domain()
    }
}

impl Shared {
    #[inline]
    fn put(&self, index: u32) {
        // In a child of `fork`, a push may wait for a thread that is gone.
        if !self.region.domain().device().generation().is_inherited() {
            // The queue has room for every index.
            let _ = self.free.push(index);
        }
    }
}

impl PartialEq for Pool {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Pool {}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pool({} of {} free, {} bytes each)", self.available(), self.count(), self.0.size)
    }
}

/// Registered bytes with one owner: the program, or the queue that it was posted to.
///
/// It dereferences to its first `len()` bytes. A send or write carries those, and a read fills
/// them; a receive offers the whole capacity, and sets the length when it completes.
pub struct Buffer {
    pool: Arc<Shared>,
    index: u32,
    length: u32,
}

impl Buffer {
    /// The most bytes that it holds.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.pool.size as usize
    }

    /// Sets the length, up to the capacity, and changes no byte.
    #[inline]
    pub fn set_len(&mut self, length: usize) -> Result<()> {
        Error::check_bounds(0, length as u64, self.pool.size.into())?;
        self.length = length as u32;
        Ok(())
    }

    /// Makes it a copy of `bytes`, if they fit.
    #[inline]
    pub fn fill_from(&mut self, bytes: &[u8]) -> Result<()> {
        self.set_len(bytes.len())?;
        self.copy_from_slice(bytes);
        Ok(())
    }

    /// The domain whose queue pairs take it.
    #[inline]
    pub fn domain(&self) -> &Domain {
        self.pool.region.domain()
    }

    /// The pool that it goes back to.
    pub fn pool(&self) -> Pool {
        Pool(self.pool.clone())
    }

    pub(crate) fn region(&self) -> &Region {
        &self.pool.region
    }

    #[inline]
    fn written(&self) -> &AtomicU64 {
        &self.pool.written[self.index as usize]
    }

    /// Notes that the program, the device or a peer may write its first `count` bytes.
    #[inline]
    pub(crate) fn note_written(&self, count: usize) {
        let written = self.written();
        let before = written.load(Relaxed);
        written.store(before & RECEIVING | (before & !RECEIVING).max(count as u64), Relaxed);
    }

    /// Takes as its length as much of `received` as it holds, and returns the rest.
    #[inline]
    pub(crate) fn set_received(&mut self, received: u32) -> u32 {
        self.length = received.min(self.pool.size);
        let written = self.written();
        written.store((written.load(Relaxed) & !RECEIVING).max(self.length.into()), Relaxed);
        received - self.length
    }

    /// A receive that fails may have taken any part of its message.
    pub(crate) fn set_failed(&mut self) {
        self.note_written(self.capacity());
        self.length = 0;
    }

    #[inline]
    pub(crate) fn segment(&self, whole: bool) -> Segment {
        if whole {
            self.written().store(self.written().load(Relaxed) | RECEIVING, Relaxed);
        }
        Segment {
            address: self.start().expose_provenance() as u64,
            length: if whole { self.pool.size } else { self.length },
            local_key: self.pool.region.local_key,
        }
    }

    #[inline]
    pub(crate) fn start(&self) -> *mut u8 {
        self.pool.region.start().wrapping_add(self.index as usize * self.pool.stride)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped, initialised and this buffer's alone. The device touches
        // them only while a queue owns the buffer, and a queue never looks inside.
        unsafe { slice::from_raw_parts(self.start(), self.length as usize) }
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

/// Only the bytes up to the end of the range are cleared for the next user.
impl<I: SliceIndex<[u8]>> IndexMut<I> for Buffer {
    #[inline]
    fn index_mut(&mut self, index: I) -> &mut I::Output {
        // SAFETY: as in `deref`.
        let all = unsafe { slice::from_raw_parts_mut(self.start(), self.length as usize) };
        let part = &mut all[index];
        let offset = std::ptr::from_mut(part).addr() - self.start().addr();
        self.note_written(offset + size_of_val(part));
        part
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        self.pool.put(self.index);
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} of {} bytes)", self.length, self.pool.size)
    }
}
