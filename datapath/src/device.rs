//! Devices and their protection domains.

use std::sync::Arc;
use std::{fmt, mem};

use ibcm_mad::Access;

use crate::seam::{Backend, Handle, Limits, Object};
use crate::{Buffer, Error, Exposed, Pool, Result};

/// An open RDMA device. Clones are equal, and it closes after everything made on it.
#[derive(Clone)]
pub struct Device(Arc<dyn Backend>);

impl Device {
    /// Opens the kernel's device of this name, such as `mlx5_0`, through libibverbs.
    pub fn open_verbs(name: &str) -> Result<Self> {
        Ok(Self(Arc::new(crate::verbs::Verbs::open(name)?)))
    }

    /// Wraps any other back end, such as the soft device.
    pub fn from_backend(backend: Arc<dyn Backend>) -> Self {
        Self(backend)
    }

    /// The name that users know it by.
    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// What it can do at most.
    pub fn limits(&self) -> Limits {
        self.0.limits()
    }

    /// Makes a protection domain.
    pub fn create_domain(&self) -> Result<Domain> {
        let handle = self.0.create_domain();
        let handle = handle.map_err(|cause| Error::system("make a protection domain", cause))?;
        // SAFETY: the handle is new, and of this kind and device.
        Ok(Domain(Arc::new(unsafe { Owned::new(self, Object::Domain, handle, ()) })))
    }

    #[inline]
    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.0
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}

/// A protection domain: a queue pair, and its peer, reach only the memory of its own domain.
#[derive(Clone)]
pub struct Domain(Arc<Owned<()>>);

impl Domain {
    /// The device that it was made on.
    #[inline]
    pub fn device(&self) -> &Device {
        self.0.device()
    }

    /// Registers `count` zeroed buffers of `size` bytes, as one region that no peer can reach.
    pub fn pool(&self, count: usize, size: usize) -> Result<Pool> {
        Pool::new(self, count, size)
    }

    /// Registers one zeroed buffer, as a region of its own. A pool is far cheaper for many.
    pub fn buffer(&self, size: usize) -> Result<Buffer> {
        self.pool(1, size)?.take()
    }

    /// Registers zeroed memory that any peer of this domain may reach, given its key.
    pub fn expose(&self, length: usize, access: Access) -> Result<Exposed> {
        Exposed::new(self, length, access)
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

/// An object of a device, with whatever must outlive it.
/// If the device fails to destroy the object, all of that is leaked.
pub(crate) struct Owned<Needs> {
    kind: Object,
    handle: Handle,
    held: mem::ManuallyDrop<(Needs, Device)>,
}

impl<Needs> Owned<Needs> {
    /// # Safety
    ///
    /// `handle` is a live `kind` of `device`, which nothing else destroys.
    pub unsafe fn new(device: &Device, kind: Object, handle: Handle, needs: Needs) -> Self {
        Self { kind, handle, held: mem::ManuallyDrop::new((needs, device.clone())) }
    }

    pub fn handle(&self) -> Handle {
        self.handle
    }

    pub fn needs(&self) -> &Needs {
        &self.held.0
    }

    pub fn device(&self) -> &Device {
        &self.held.1
    }
}

impl<Needs> Drop for Owned<Needs> {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and each object that refers to it keeps us alive.
        if unsafe { self.device().backend().destroy(self.kind, self.handle) }.is_ok() {
            // SAFETY: nothing uses the field after this.
            unsafe { mem::ManuallyDrop::drop(&mut self.held) }
        }
    }
}
