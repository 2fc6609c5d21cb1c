//! Memory that is registered with a device.

use ibcm_mad::Access;

use super::Memory;
use crate::backend::{Handle, Object, Sharing};
use crate::owned::Owned;
use crate::{Domain, Error, Result};

/// Memory that stays valid for as long as the device knows it.
pub(crate) struct Region {
    owned: Owned<(Memory, Domain)>,
    pub local_key: u32,
    pub remote_key: u32,
}

impl Region {
    pub fn new(domain: &Domain, memory: Memory, access: Access, sharing: Sharing) -> Result<Self> {
        let device = domain.device();
        let windows = if device.limits().windows { Access::BIND_WINDOW } else { Access::empty() };
        // A bit that has no name here could change what the key reaches.
        let access =
            (access & Access::all() & !Access::BIND_WINDOW) | Access::LOCAL_WRITE | windows;
        // SAFETY: the domain is live, and `Owned` keeps it and the memory beyond the region.
        let made =
            unsafe { device.backend().register(domain.handle(), memory.bytes(), access, sharing) }
                .map_err(|cause| Error::registration(memory.len(), cause))?;
        // SAFETY: the handle is new, and of this kind and device.
        let owned =
            unsafe { Owned::new(device, Object::Region, made.handle, (memory, domain.clone())) };
        Ok(Self { owned, local_key: made.local_key, remote_key: made.remote_key })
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
