//! Names for a peer's memory.

use crate::{Error, Result};

/// A range of memory at the other end (`remote_addr` and `rkey`), as its owner described it.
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

    /// The `length` bytes from `offset` on, if they are within it.
    #[inline]
    pub fn slice(&self, offset: u64, length: u64) -> Result<Self> {
        let addressable = self.length.min(u64::MAX - self.address);
        Error::check_bounds(offset, length, addressable)?;
        Ok(Self { address: self.address + offset, key: self.key, length })
    }
}
