//! A memory region that a peer may read or write at any time.
//!
//! No Rust reference to its bytes would be sound, so every access goes through the atomic copies of
//! `backend::shared_memory`.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::{fmt, slice};

use ibcm_mad::Access;

use super::{Memory, Region, Remote};
use crate::backend::{Sharing, shared_memory};
use crate::{Domain, Error, Result};

const WORD: usize = size_of::<AtomicU64>();

/// A memory region (`ibv_mr`) that a peer may read or write until it, and every window on it, is
/// dropped.
///
/// Its bytes may change at any moment, so the program reaches them only by copies and atomics. A
/// copy that runs during a peer's write may see part of that write. The key also covers the padding
/// up to a multiple of 8 bytes. If the region has no remote rights, a peer reaches it only through
/// a [`Window`](crate::Window).
///
/// ```
/// # use ibcm_datapath::*;
/// # fn run(domain: &Domain) -> Result<()> {
/// let memory = domain.expose(4096, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
/// memory.write_at(0, b"hello")?;
/// let remote = memory.remote(); // send its address, key and length to the peer
/// # Ok(())
/// # }
/// ```
#[doc(alias("ibv_mr", "mr"))]
pub struct Exposed {
    region: Arc<Region>,
    length: usize,
}

impl Domain {
    /// Registers zeroed memory that any peer of this domain may reach, given its key.
    ///
    /// # Errors
    ///
    /// [`Error::MemoryLockLimit`] if the memory does not fit under `RLIMIT_MEMLOCK`, and
    /// [`Error::Device`] if it cannot be mapped or the device refuses it.
    #[doc(alias("ibv_reg_mr", "rdma_reg_read", "rdma_reg_write"))]
    pub fn expose(&self, length: usize, access: Access) -> Result<Exposed> {
        let padded = length.max(1).div_ceil(WORD).saturating_mul(WORD);
        Ok(Exposed { length, ..self.expose_memory(Memory::zeroed(padded)?, access)? })
    }

    /// Registers your own memory so that any peer of this domain may reach it, given its key.
    /// Its address and length must be multiples of 8.
    ///
    /// # Errors
    ///
    /// - [`Error::Misaligned`] if the memory is empty, or its address or length is not a multiple
    ///   of 8.
    /// - [`Error::MemoryLockLimit`] if it does not fit under `RLIMIT_MEMLOCK`.
    /// - [`Error::Device`] if the device refuses it.
    #[doc(alias = "ibv_reg_mr")]
    pub fn expose_memory(&self, memory: Memory, access: Access) -> Result<Exposed> {
        let length = memory.len();
        if length == 0 || !(memory.bytes().addr() | length).is_multiple_of(WORD) {
            let need = "exposed memory must start on a multiple of 8, and have one as its length";
            return Err(Error::Misaligned { need });
        }
        Ok(Exposed {
            region: Arc::new(Region::new(self, memory, access, Sharing::Concurrent)?),
            length,
        })
    }
}

impl Exposed {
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
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] if the range goes past the end of the memory.
    pub fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        Error::check_bounds(offset as u64, into.len() as u64, self.length as u64)?;
        shared_memory::read(self.words(), offset, into);
        Ok(())
    }

    /// Copies `from` to the bytes from `offset` on.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] if the range goes past the end of the memory.
    pub fn write_at(&self, offset: usize, from: &[u8]) -> Result<()> {
        Error::check_bounds(offset as u64, from.len() as u64, self.length as u64)?;
        shared_memory::write(self.words(), offset, from);
        Ok(())
    }

    /// The 8 bytes at `offset`, a multiple of 8. On most hardware, a peer's atomic operations are
    /// atomic among themselves but not against the CPU's.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] if the 8 bytes go past the end of the memory, and
    /// [`Error::Misaligned`] if `offset` is not a multiple of 8.
    pub fn atomic(&self, offset: usize) -> Result<&AtomicU64> {
        Error::check_bounds(offset as u64, WORD as u64, self.length as u64)?;
        let need = "the offset of an atomic must be a multiple of 8";
        self.words()
            .get(offset / WORD)
            .filter(|_| offset.is_multiple_of(WORD))
            .ok_or(Error::Misaligned { need })
    }

    /// A second owner, for a call on another thread.
    #[doc(hidden)]
    pub fn share(&self) -> Self {
        Self { region: self.region.clone(), length: self.length }
    }

    pub(crate) fn region(&self) -> &Arc<Region> {
        &self.region
    }

    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the memory is aligned, initialised and this long, and everyone's access to it
        // is atomic.
        unsafe { slice::from_raw_parts(self.region.start().cast(), self.length.div_ceil(WORD)) }
    }
}

impl fmt::Debug for Exposed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Exposed({} bytes)", self.length)
    }
}
