//! Protection domains.
//!
//! `Domain` has more methods in `memory` and `address`, beside the objects that they make.

use std::ffi::c_void;
use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::backend::{Handle, Object};
use crate::owned::{DropGuard, Owned};
use crate::{Device, Error, Result};

/// A protection domain (`ibv_pd`): a queue pair, and its peer, reach only the memory of its own
/// domain.
///
/// ```
/// # use ibcm_datapath::*;
/// # fn run(device: &Device) -> Result<()> {
/// let domain = device.create_domain()?;
/// let pool = domain.pool(16, 4096)?; // buffers to post
/// let table = domain.expose(1024, Access::REMOTE_READ)?; // memory for a peer to read
/// # Ok(())
/// # }
/// ```
#[doc(alias("ibv_pd", "pd", "ibv_dealloc_pd"))]
#[derive(Clone)]
pub struct Domain(Arc<Owned<Option<DropGuard>>>);

impl Device {
    /// Makes a protection domain.
    ///
    /// # Errors
    ///
    /// [`Error::Device`] if the device refuses.
    #[doc(alias = "ibv_alloc_pd")]
    #[inline(never)]
    pub fn create_domain(&self) -> Result<Domain> {
        let handle = self.backend().create_domain();
        let handle = handle.map_err(|cause| Error::system("make a protection domain", cause))?;
        // SAFETY: the handle is new, and of this kind and device.
        Ok(Domain(Arc::new(unsafe { Owned::new(self, Object::Domain, handle, None) })))
    }
}

impl Domain {
    /// The device that it was made on.
    #[inline]
    pub fn device(&self) -> &Device {
        self.0.device()
    }

    /// Its `ibv_pd`, which lives as long as it does. A soft device's has none.
    pub fn as_raw(&self) -> Option<NonNull<c_void>> {
        self.device().raw(self.handle())
    }

    /// # Safety
    ///
    /// `handle` is a domain of `device`, and outlives this and everything made in it.
    pub(crate) unsafe fn borrowed(device: &Device, handle: Handle, owner: DropGuard) -> Self {
        // SAFETY: the caller's promise is the same.
        Self(Arc::new(unsafe { Owned::borrowed(device, handle, Some(owner)) }))
    }

    /// A number that no other domain has while this one lives.
    pub(crate) fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub(crate) fn has_clones(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    pub(crate) fn handle(&self) -> Handle {
        self.0.handle()
    }
}

impl PartialEq for Domain {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Domain {}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Domain").field(self.device()).field(&self.handle()).finish()
    }
}
