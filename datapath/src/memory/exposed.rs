//! Memory that a peer may reach at any time.

use std::sync::atomic::AtomicU64;
use std::{fmt, slice};

use ibcm_mad::Access;

use super::Remote;
use super::region::Region;
use crate::seam::{Sharing, shared_memory};
use crate::{Domain, Error, Result};

const WORD: usize = size_of::<AtomicU64>();

/// Memory that a peer may read or write until it is dropped.
///
/// It may change at any moment, so the program reaches it by copy only, and a copy that meets a
/// peer's write may see part of it. The key also covers the padding up to a multiple of 8 bytes.
pub struct Exposed {
    region: Region,
    length: usize,
}

impl Exposed {
    pub(crate) fn new(domain: &Domain, length: usize, access: Access) -> Result<Self> {
        let padded = length.max(1).div_ceil(WORD).saturating_mul(WORD);
        Ok(Self { region: Region::new(domain, padded, access, Sharing::Concurrent)?, length })
    }

    /// What a peer needs to reach it.
    pub fn remote(&self) -> Remote {
        let address = self.region.start().expose_provenance() as u64;
        Remote::new(address, self.region.remote_key, self.length as u64)
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Fills `into` with the bytes from `offset` on.
    pub fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        Error::check_bounds(offset as u64, into.len() as u64, self.length as u64)?;
        shared_memory::read(self.words(), offset, into);
        Ok(())
    }

    /// Copies `from` to the bytes from `offset` on.
    pub fn write_at(&self, offset: usize, from: &[u8]) -> Result<()> {
        Error::check_bounds(offset as u64, from.len() as u64, self.length as u64)?;
        shared_memory::write(self.words(), offset, from);
        Ok(())
    }

    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned, initialised and this long, and everyone's access to it
        // is atomic.
        unsafe { slice::from_raw_parts(self.region.start().cast(), self.length.div_ceil(WORD)) }
    }
}

impl fmt::Debug for Exposed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Exposed({} bytes)", self.length)
    }
}
