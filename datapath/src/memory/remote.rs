//! The address, key and length of a peer's memory, which RDMA reads, writes and atomic operations
//! name as their target. Requests are checked against the length before they are posted.

use crate::{Error, Result};

/// A range of memory at the other end (`remote_addr` and `rkey`), as its owner described it.
///
/// ```
/// # use ibcm_datapath::*;
/// let table = Remote::new(0x1000, 0x2a, 4096);
/// let row = table.slice(128, 64)?;
/// assert_eq!((row.address(), row.key(), row.length()), (0x1080, 0x2a, 64));
/// assert!(table.slice(4090, 8).is_err());
/// # Ok::<(), Error>(())
/// ```
#[doc(alias("remote_addr", "rkey"))]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Remote {
    address: u64,
    key: u32,
    length: u64,
}

impl Remote {
    /// The `length` bytes at `address` that the remote key `key` opens.
    pub const fn new(address: u64, key: u32, length: u64) -> Self {
        Self { address, key, length }
    }

    /// The owner's virtual address of its start.
    pub const fn address(&self) -> u64 {
        self.address
    }

    /// Its remote key.
    pub const fn key(&self) -> u32 {
        self.key
    }

    /// Its length in bytes.
    pub const fn length(&self) -> u64 {
        self.length
    }

    /// The `length` bytes from `offset` on.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] if they go past the end of the range, or of the address space.
    #[inline]
    pub fn slice(&self, offset: u64, length: u64) -> Result<Self> {
        let addressable = self.length.min(u64::MAX - self.address);
        Error::check_bounds(offset, length, addressable)?;
        Ok(Self { address: self.address + offset, key: self.key, length })
    }
}
