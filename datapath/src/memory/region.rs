//! A memory region (`ibv_mr`) together with the memory that it covers.
//!
//! Pools, exposed memory, loans and the queue pairs' own buffers all register through `Region`.

use std::os::fd::BorrowedFd;
use std::ptr;

use ibcm_mad::Access;

use super::Memory;
use crate::backend::{Handle, Object, Registration, Sharing};
use crate::owned::Owned;
use crate::{Domain, Error, Result};

/// A memory region, which keeps its memory and its domain alive until it is deregistered.
pub(crate) struct Region {
    owned: Owned<(Memory, Domain)>,
    pub local_key: u32,
    pub remote_key: u32,
}

impl Region {
    pub fn new(domain: &Domain, memory: Memory, access: Access, sharing: Sharing) -> Result<Self> {
        let (backend, access) = (domain.device().backend(), rights(domain, access | memory.flags));
        // SAFETY: the domain is live, and `Owned` keeps it and the memory beyond the region.
        let made = unsafe {
            backend.register(domain.handle(), memory.range_to_register(), access, sharing)
        }
        .map_err(|cause| Error::registration(memory.len(), cause))?;
        Ok(Self::from_registration(domain, made, memory))
    }

    /// Registers a range of a dma-buf, whose offsets serve as its addresses.
    pub fn of_dmabuf(
        domain: &Domain,
        dmabuf: BorrowedFd<'_>,
        offset: usize,
        length: usize,
    ) -> Result<Self> {
        let (backend, access) = (domain.device().backend(), rights(domain, Access::empty()));
        // SAFETY: the domain is live, and `Owned` keeps it beyond the region.
        let made =
            unsafe { backend.register_dmabuf(domain.handle(), dmabuf, offset, length, access) }
                .map_err(|cause| Error::optional("dma-buf support", "register a dma-buf", cause))?;
        let range = ptr::slice_from_raw_parts_mut(ptr::without_provenance_mut(offset), length);
        // SAFETY: only a `DmabufPool` gets the region, and it never touches the bytes.
        Ok(Self::from_registration(domain, made, unsafe { Memory::from_raw(range, ()) }))
    }

    fn from_registration(domain: &Domain, made: Registration, memory: Memory) -> Self {
        let held = (memory, domain.clone());
        // SAFETY: the handle is new, and of this kind and device.
        let owned = unsafe { Owned::new(domain.device(), Object::Region, made.handle, held) };
        Self { owned, local_key: made.local_key, remote_key: made.remote_key }
    }

    pub fn len(&self) -> usize {
        self.owned.dependencies().0.len()
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.owned.dependencies().0.bytes().cast()
    }

    #[inline]
    pub fn domain(&self) -> &Domain {
        &self.owned.dependencies().1
    }

    pub fn handle(&self) -> Handle {
        self.owned.handle()
    }

    /// Drops it, and says whether its key is now invalid.
    pub fn destroy(self) -> bool {
        self.owned.destroy()
    }
}

/// The access flags to register a region with, so that a peer has `access`. Every region allows
/// local writes, and on a device with windows also binds.
fn rights(domain: &Domain, access: Access) -> Access {
    let has_windows = domain.device().limits().windows;
    let windows = if has_windows { Access::BIND_WINDOW } else { Access::empty() };
    // Any other bit could change what the key reaches.
    let flush = Access::FLUSH_GLOBAL | Access::FLUSH_PERSISTENT;
    let known = (Access::all() - Access::BIND_WINDOW) | flush | Access::RELAXED_ORDERING;
    (access & known) | Access::LOCAL_WRITE | windows
}
