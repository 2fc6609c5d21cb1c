//! Buffers, and the pools that they come from and go back to.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{fmt, slice};

use crossbeam_queue::ArrayQueue;
use ibcm_mad::Access;

use super::{MAX_MESSAGE, Memory, Region};
use crate::seam::{Segment, Sharing};
use crate::{Domain, Error, Result};

/// No two buffers share a cache line.
const ALIGNMENT: usize = 64;

/// Registered buffers of one size. Any thread may take and drop them, without a lock.
#[derive(Clone)]
pub struct Pool(Arc<Stock>);

struct Stock {
    region: Region,
    size: u32,
    stride: usize,
    /// Each index is either here or in one `Buffer`.
    free: ArrayQueue<u32>,
}

impl Pool {
    pub(crate) fn new(domain: &Domain, count: usize, size: usize) -> Result<Self> {
        Self::check(count, size)?;
        let stride = size.next_multiple_of(ALIGNMENT);
        Self::register(domain, Memory::zeroed(stride.saturating_mul(count))?, size, stride)
    }

    pub(crate) fn in_memory(domain: &Domain, memory: Memory, size: usize) -> Result<Self> {
        Self::check(memory.len() / size.max(1), size)?;
        Self::register(domain, memory, size, size)
    }

    fn check(count: usize, size: usize) -> Result<()> {
        Error::check_range("the size of a buffer", size as u64, 1, MAX_MESSAGE)?;
        Error::check_range("the number of buffers", count as u64, 1, 1 << 24)
    }

    fn register(domain: &Domain, memory: Memory, size: usize, stride: usize) -> Result<Self> {
        let count = memory.len() / stride;
        let region = Region::new(domain, memory, Access::empty(), Sharing::Exclusive)?;
        let stock = Stock { region, size: size as u32, stride, free: ArrayQueue::new(count) };
        (0..count as u32).for_each(|index| stock.put(index));
        Ok(Self(Arc::new(stock)))
    }

    /// Takes a buffer, at its full length. It holds whatever its last user left in it.
    #[inline]
    pub fn take(&self) -> Result<Buffer> {
        match self.0.free.pop() {
            Some(index) => Ok(Buffer { stock: self.0.clone(), index, length: self.0.size }),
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

impl Stock {
    #[inline]
    fn put(&self, index: u32) {
        let _has_room_for_every_index = self.free.push(index);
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
    stock: Arc<Stock>,
    index: u32,
    length: u32,
}

impl Buffer {
    /// The most bytes that it holds.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.stock.size as usize
    }

    /// Sets the length, up to the capacity, and changes no byte.
    #[inline]
    pub fn set_len(&mut self, length: usize) -> Result<()> {
        Error::check_bounds(0, length as u64, self.stock.size.into())?;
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
        self.stock.region.domain()
    }

    /// The pool that it goes back to.
    pub fn pool(&self) -> Pool {
        Pool(self.stock.clone())
    }

    pub(crate) fn region(&self) -> &Region {
        &self.stock.region
    }

    /// Takes as its length as much of `received` as it holds, and returns the rest.
    #[inline]
    pub(crate) fn absorb(&mut self, received: u32) -> u32 {
        self.length = received.min(self.stock.size);
        received - self.length
    }

    #[inline]
    pub(crate) fn segment(&self, whole: bool) -> Segment {
        Segment {
            address: self.start().expose_provenance() as u64,
            length: if whole { self.stock.size } else { self.length },
            local_key: self.stock.region.local_key,
        }
    }

    #[inline]
    pub(crate) fn start(&self) -> *mut u8 {
        self.stock.region.start().wrapping_add(self.index as usize * self.stock.stride)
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
        self.stock.put(self.index);
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} of {} bytes)", self.length, self.stock.size)
    }
}
