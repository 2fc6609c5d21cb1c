//! Buffers, and the pools that they come from and go back to.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{fmt, slice};

use crossbeam_queue::ArrayQueue;
use ibcm_mad::Access;

use super::{MAX_MESSAGE, Memory, Region};
use crate::backend::{Segment, Sharing};
use crate::{Domain, Error, Result};

/// No two buffers share a cache line.
const ALIGNMENT: usize = 64;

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
    /// `size` bytes as fit.
    #[inline(never)]
    pub fn pool_in(&self, memory: Memory, size: usize) -> Result<Pool> {
        Pool::check(memory.len() / size.max(1), size)?;
        Pool::register(self, memory, size, size)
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
        let pool = Shared { region, size: size as u32, stride, free: ArrayQueue::new(count) };
        (0..count as u32).for_each(|index| pool.put(index));
        Ok(Self(Arc::new(pool)))
    }

    /// Takes a buffer, at its full length. It holds whatever its last user left in it.
    #[inline]
    pub fn take(&self) -> Result<Buffer> {
        match self.0.free.pop() {
            Some(index) => Ok(Buffer { pool: self.0.clone(), index, length: self.0.size }),
            None => Err(Error::PoolEmpty { count: self.count() }),
        }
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
        // The queue has room for every index.
        let _ = self.free.push(index);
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

    /// Takes as its length as much of `received` as it holds, and returns the rest.
    #[inline]
    pub(crate) fn set_received(&mut self, received: u32) -> u32 {
        self.length = received.min(self.pool.size);
        received - self.length
    }

    #[inline]
    pub(crate) fn segment(&self, whole: bool) -> Segment {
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
        // SAFETY: as in `deref`.
        unsafe { slice::from_raw_parts_mut(self.start(), self.length as usize) }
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
