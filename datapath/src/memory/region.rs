//! Anonymous mappings, registered with a device.

use std::ptr;

use ibcm_mad::Access;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::device::Owned;
use crate::seam::{Object, Sharing};
use crate::{Domain, Error, Result};

/// Zeroed, page-aligned memory.
struct Mapping(*mut [u8]);

// SAFETY: a mapping never touches its bytes, and any thread may unmap it.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(length: usize) -> Result<Self> {
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), length, rights, MapFlags::PRIVATE) };
        let start = start.map_err(|cause| Error::system("map memory", cause))?;
        Ok(Self(ptr::slice_from_raw_parts_mut(start.cast(), length)))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and neither a region nor a buffer outlives it.
        let _leaked_on_failure = unsafe { munmap(self.0.cast(), self.0.len()) };
    }
}

/// Memory that stays mapped for as long as the device knows it.
pub(super) struct Region {
    owned: Owned<(Mapping, Domain)>,
    pub local_key: u32,
    pub remote_key: u32,
}

impl Region {
    pub fn new(domain: &Domain, length: usize, access: Access, sharing: Sharing) -> Result<Self> {
        let mapping = Mapping::new(length)?;
        let device = domain.device();
        let access = access | Access::LOCAL_WRITE;
        // SAFETY: the domain is live, and `Owned` keeps it and the mapping beyond the region.
        let made =
            unsafe { device.backend().register(domain.handle(), mapping.0, access, sharing) }
                .map_err(|cause| Error::registration(length, cause))?;
        let needs = (mapping, domain.clone());
        // SAFETY: the handle is new, and of this kind and device.
        let owned = unsafe { Owned::new(device, Object::Region, made.handle, needs) };
        Ok(Self { owned, local_key: made.local_key, remote_key: made.remote_key })
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.owned.needs().0.0.cast()
    }

    #[inline]
    pub fn domain(&self) -> &Domain {
        &self.owned.needs().1
    }
}
