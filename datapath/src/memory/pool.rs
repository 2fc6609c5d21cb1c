//! Making a pool, and taking and returning its buffers.
//!
//! A pool is one `Region`, cut into buffers of one size, with a lock-free queue of the free
//! indexes. A buffer is cleared when it is taken, and only as far as it may have been written.

use std::cell::UnsafeCell;
use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_queue::ArrayQueue;
use ibcm_mad::Access;

use super::buffer::{Header, Pool, Shared, Source};
use super::{Buffer, MAX_MESSAGE, Memory, Region};
use crate::backend::{Segment, Sharing};
use crate::{Domain, Error, Result};

/// Buffers start at multiples of this, so that no two share a cache line.
const ALIGNMENT: usize = 64;
/// The value of `Header::written` for a buffer in the program's own memory that has not been taken
/// yet. Such a buffer keeps its contents for its first user.
const FIRST_CONTENTS: u32 = u32::MAX;

impl Domain {
    /// Registers `count` zeroed buffers of `size` bytes, as one region that no peer can reach.
    ///
    /// # Errors
    ///
    /// - [`Error::OutOfRange`] unless `count` is from 1 to 16,777,216 and `size` from 1 to
    ///   [`MAX_MESSAGE`].
    /// - [`Error::MemoryLockLimit`] if the memory does not fit under `RLIMIT_MEMLOCK`.
    /// - [`Error::Device`] if it cannot be mapped, or the device refuses it.
    #[doc(alias("ibv_reg_mr", "rdma_reg_msgs"))]
    #[inline(never)]
    pub fn pool(&self, count: usize, size: usize) -> Result<Pool> {
        Pool::check(count, size)?;
        let stride = size.next_multiple_of(ALIGNMENT);
        let region = self.register(Memory::zeroed(stride.saturating_mul(count))?)?;
        Ok(Pool::new(region, size, stride, 0))
    }

    /// Registers your own memory as a pool that no peer can reach, cut into as many buffers of
    /// `size` bytes as fit. Each keeps its contents for its first user, and is
    /// [cleared](Pool::take) only when it is taken again.
    ///
    /// # Errors
    ///
    /// It fails as [`pool`](Self::pool) does for that many buffers, so with [`Error::OutOfRange`]
    /// if not even one fits.
    #[doc(alias = "ibv_reg_mr")]
    #[inline(never)]
    pub fn pool_in(&self, memory: Memory, size: usize) -> Result<Pool> {
        Pool::check(memory.len() / size.max(1), size)?;
        Ok(Pool::new(self.register(memory)?, size, size, FIRST_CONTENTS))
    }

    /// Registers one zeroed buffer, as a region of its own. A pool is far cheaper for many.
    ///
    /// # Errors
    ///
    /// It fails as [`pool`](Self::pool) does.
    pub fn buffer(&self, size: usize) -> Result<Buffer> {
        self.pool(1, size)?.take()
    }

    fn register(&self, memory: Memory) -> Result<Region> {
        Region::new(self, memory, Access::empty(), Sharing::Exclusive)
    }
}

impl Pool {
    pub(super) fn check(count: usize, size: usize) -> Result<()> {
        Error::check_range("the size of a buffer", size as u64, 1, MAX_MESSAGE)?;
        Error::check_range("the number of buffers", count as u64, 1, 1 << 24)
    }

    pub(super) fn new(region: Region, size: usize, stride: usize, written: u32) -> Self {
        let (count, size) = (region.len() / stride, size as u32);
        let header = |index: usize| {
            let address = (region.start().expose_provenance() + index * stride) as u64;
            let segment = Segment { address, length: size, local_key: region.local_key };
            let mut header = Header::new(segment, region.domain());
            header.written = written;
            UnsafeCell::new(header)
        };
        let pool = Self(Arc::new(Shared {
            headers: (0..count).map(header).collect(),
            region: Some(region),
            size,
            free: ArrayQueue::new(count),
            clears: true.into(),
            drops_on_worker: false.into(),
        }));
        (0..count as u32).for_each(|index| pool.put(index));
        pool
    }

    /// Takes a buffer, at its full length. Whatever an earlier user may have written is zeroed
    /// first. To keep that cheap for small messages, write with [`fill_from`](Buffer::fill_from) or
    /// `buffer[..n]`, which mark only those bytes as written.
    ///
    /// # Errors
    ///
    /// [`Error::PoolEmpty`] if every buffer is in use, and [`Error::Device`] if the pool was
    /// inherited through `fork`.
    #[inline]
    pub fn take(&self) -> Result<Buffer> {
        self.domain().device().require_own("take a buffer")?;
        let index = self.0.free.pop().ok_or_else(|| Error::PoolEmpty { count: self.count() })?;
        let cell = NonNull::from(&self.0.headers[index as usize]).cast::<Header>();
        // SAFETY: the index has made the header ours alone.
        let header = unsafe { &mut *cell.as_ptr() };
        if header.written == FIRST_CONTENTS {
            header.written = self.0.size;
        } else if header.dirty() > 0 && self.0.clears.load(Relaxed) {
            // SAFETY: the bytes are within the buffer, and a pool that clears is in our memory.
            unsafe { header.segment.start().write_bytes(0, header.dirty() as usize) };
            header.written = 0;
        }
        (header.segment.length, header.is_receiving) = (self.0.size, false);
        header.source = Some(Source::Pool(self.clone(), index));
        // SAFETY: the header has just got its source.
        Ok(unsafe { Buffer::new(cell) })
    }

    /// Stops [`take`](Self::take) from clearing buffers, in every clone of the pool. It suits a
    /// pool whose users trust each other, or always fill what they send.
    #[must_use]
    pub fn without_clearing(self) -> Self {
        self.0.clears.store(false, Relaxed);
        self
    }

    /// Leaves the slow deregistration to a worker thread, whichever thread drops the last buffer or
    /// clone.
    #[doc(hidden)]
    #[must_use]
    pub fn dropped_on_worker(self) -> Self {
        self.0.drops_on_worker.store(true, Relaxed);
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
    #[inline]
    pub fn domain(&self) -> &Domain {
        self.region().domain()
    }

    #[inline]
    pub(super) fn region(&self) -> &Region {
        self.0.region.as_ref().expect("only its drop takes the region")
    }

    #[inline]
    pub(super) fn put(&self, index: u32) {
        // In a child of `fork`, a push may wait for a thread that is gone.
        if !self.domain().device().generation().is_inherited() {
            // The queue has room for every index.
            let _ = self.0.free.push(index);
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // A child of `fork` deregisters nothing, and so needs no worker.
        let is_own = |region: &Region| !region.domain().device().generation().is_inherited();
        let is_slow = *self.drops_on_worker.get_mut();
        if let Some(region) = self.region.take_if(|region| is_slow && is_own(region)) {
            ibcm_sys::workers::submit(move || drop(region));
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
