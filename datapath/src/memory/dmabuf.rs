//! Buffers in the memory of another device, such as a GPU, which the CPU cannot touch.
//!
//! The types here wrap `Pool` and `Buffer`, and leave out every method that reaches the bytes.

use std::fmt;
use std::os::fd::AsFd;

use super::{Buffer, Pool, Region};
use crate::{Domain, Error, Result};

/// Buffers of one size in a dma-buf. Nothing ever clears them, so each has its last user's bytes.
///
/// It is tested against a mock device only, and not with a GPU.
#[doc(alias("ibv_reg_dmabuf_mr", "gpu", "GPUDirect"))]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DmabufPool(Pool);

impl Domain {
    /// Registers `count` buffers of `size` bytes, from `offset` of a dma-buf on, as one region that
    /// no peer can reach. The descriptor may be closed afterwards.
    ///
    /// # Errors
    ///
    /// - [`Error::OutOfRange`] unless `count` is from 1 to 16,777,216 and `size` from 1 to
    ///   [`MAX_MESSAGE`](crate::MAX_MESSAGE).
    /// - [`Error::OutOfBounds`] if the range ends beyond `isize::MAX`.
    /// - [`Error::Unsupported`] if the device or libibverbs cannot register a dma-buf.
    /// - [`Error::Device`] if the device refuses this one. On mlx5 that is also the error unless
    ///   the process was started with `MLX5_SCATTER_TO_CQE=0`, as the provider would otherwise copy
    ///   small messages with the CPU.
    #[doc(alias = "ibv_reg_dmabuf_mr")]
    pub fn dmabuf_pool(
        &self,
        dmabuf: impl AsFd,
        offset: usize,
        count: usize,
        size: usize,
    ) -> Result<DmabufPool> {
        Pool::check(count, size)?;
        let length = count as u64 * size as u64;
        Error::check_bounds(offset as u64, length, isize::MAX as u64)?;
        let region = Region::of_dmabuf(self, dmabuf.as_fd(), offset, length as usize)?;
        Ok(DmabufPool(Pool::new(region, size, size, 0).without_clearing()))
    }
}

impl DmabufPool {
    /// Takes a buffer, at its full length.
    ///
    /// # Errors
    ///
    /// [`Error::PoolEmpty`] if every buffer is in use. It also fails in a child of `fork`.
    pub fn take(&self) -> Result<DmabufBuffer> {
        self.0.take().map(DmabufBuffer)
    }

    /// How many buffers it was made with.
    pub fn count(&self) -> usize {
        self.0.count()
    }

    /// How many buffers are free just now.
    pub fn available(&self) -> usize {
        self.0.available()
    }
}

/// A buffer in a dma-buf. It is posted and lent as a [`Buffer`] is, but the program cannot reach
/// its bytes. [`Buffers::take_dmabuf`](crate::Buffers::take_dmabuf) takes it out of its completion.
// The buffer must never be dereferenced or given out, as its address is an offset in the dma-buf.
pub struct DmabufBuffer(pub(super) Buffer);

impl DmabufBuffer {
    /// Where its bytes start in the dma-buf.
    pub fn offset(&self) -> usize {
        self.0.segment().address as usize
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether its length is 0.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The most bytes that it holds.
    pub fn capacity(&self) -> usize {
        self.0.capacity()
    }

    /// Sets the length, up to the capacity.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] if `length` is more than the capacity.
    pub fn set_len(&mut self, length: usize) -> Result<()> {
        self.0.set_len(length)
    }

    /// Splits it as [`Buffer::split_off`] does.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] if `at` is more than the capacity.
    pub fn split_off(&mut self, at: usize) -> Result<Self> {
        self.0.split_off(at).map(Self)
    }
}

impl fmt::Debug for DmabufBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DmabufBuffer({} bytes at {})", self.len(), self.offset())
    }
}
