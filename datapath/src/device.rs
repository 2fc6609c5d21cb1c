//! Devices and their protection domains.

use std::ffi::c_void;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use ibcm_mad::{Access, AddressVector, Qpn};
use ibcm_sys::{Generation, without_fork};

use crate::inherited::Inherited;
use crate::owned::{Keeper, Owned};
use crate::seam::{AsyncEvent, Backend, Handle, Limits, Object};
use crate::verbs::Verbs;
use crate::{AddressHandle, Buffer, Error, Exposed, Memory, Pool, Result};

/// An open RDMA device. Clones are equal, and it closes after everything made on it.
#[derive(Clone)]
pub struct Device(Arc<dyn Backend>, Generation);

impl Device {
    /// Opens the kernel's device of this name, such as `mlx5_0`, through libibverbs.
    pub fn open_verbs(name: &str) -> Result<Self> {
        Ok(Self(Arc::new(without_fork(|| Verbs::open(name))?), Generation::ANY))
    }

    /// Likewise, for this process only. A child of `fork` keeps none of its descriptors, and there
    /// every call on it or on what was made from it fails.
    pub fn open_private(name: &str) -> Result<Self> {
        Ok(Self(
            Arc::new(without_fork(|| Verbs::open(name).and_then(Verbs::private))?),
            Generation::current(),
        ))
    }

    /// Uses an `ibv_context` that was opened elsewhere, and leaves closing it to its owner.
    ///
    /// # Safety
    ///
    /// It is of the system's `libibverbs.so.1`, and stays open until this device and everything
    /// made on it are dropped.
    pub unsafe fn from_raw(context: NonNull<c_void>) -> Result<Self> {
        // SAFETY: the caller's promise is the same.
        Ok(Self(Arc::new(unsafe { Verbs::borrow(context.cast().as_ptr()) }?), Generation::ANY))
    }

    /// Its `ibv_context`, which is open while it lives. A soft device has none.
    pub fn as_raw(&self) -> Option<NonNull<c_void>> {
        NonNull::new(self.0.verbs_context()?.pointer())
    }

    /// One of its objects as libibverbs has it.
    pub(crate) fn raw(&self, object: Handle) -> Option<NonNull<c_void>> {
        self.as_raw().and(NonNull::new(object.pointer()))
    }

    /// Wraps any other back end, such as the soft device.
    #[doc(hidden)]
    pub fn from_backend(backend: Arc<dyn Backend>) -> Self {
        Self(backend, Generation::current())
    }

    /// The name that users know it by.
    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// What it can do at most.
    pub fn limits(&self) -> Limits {
        self.0.limits()
    }

    /// How many packets its ports have dropped for a wrong Q_Key or P_Key, if it can say.
    pub fn wrong_keys(&self) -> Option<u64> {
        self.backend().wrong_keys()
    }

    /// For poll or epoll: it is readable while an incident may wait. Of libibverbs' devices only
    /// a [private](Self::open_private) one has it; the events of others are their owner's.
    pub fn incidents(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the descriptor is open for as long as the device.
        self.backend().incidents().map(|number| unsafe { BorrowedFd::borrow_raw(number) })
    }

    /// Takes the next incident of any of its queue pairs, without waiting.
    pub fn take_incident(&self) -> Result<Option<(Qpn, AsyncEvent)>> {
        self.backend().take_incident().map_err(|cause| Error::system("read a device event", cause))
    }

    /// Makes a protection domain.
    #[inline(never)]
    pub fn create_domain(&self) -> Result<Domain> {
        let handle = self.backend().create_domain();
        let handle = handle.map_err(|cause| Error::system("make a protection domain", cause))?;
        // SAFETY: the handle is new, and of this kind and device.
        Ok(Domain(Arc::new(unsafe { Owned::new(self, Object::Domain, handle, None) })))
    }

    pub(crate) fn generation(&self) -> Generation {
        self.1
    }

    #[inline]
    pub(crate) fn backend(&self) -> &dyn Backend {
        if self.1.is_inherited() { &Inherited } else { &*self.0 }
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl Hash for Device {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).cast::<()>().hash(state);
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}

/// A protection domain: a queue pair, and its peer, reach only the memory of its own domain.
#[derive(Clone)]
pub struct Domain(Arc<Owned<Option<Keeper>>>);

impl Domain {
    /// The device that it was made on.
    #[inline]
    pub fn device(&self) -> &Device {
        self.0.device()
    }

    /// Registers `count` zeroed buffers of `size` bytes, as one region that no peer can reach.
    #[inline(never)]
    pub fn pool(&self, count: usize, size: usize) -> Result<Pool> {
        Pool::new(self, count, size)
    }

    /// Registers your own memory as such a pool, cut into as many buffers of `size` bytes as fit.
    #[inline(never)]
    pub fn pool_in(&self, memory: Memory, size: usize) -> Result<Pool> {
        Pool::in_memory(self, memory, size)
    }

    /// Registers one zeroed buffer, as a region of its own. A pool is far cheaper for many.
    pub fn buffer(&self, size: usize) -> Result<Buffer> {
        self.pool(1, size)?.take()
    }

    /// Registers zeroed memory that any peer of this domain may reach, given its key.
    pub fn expose(&self, length: usize, access: Access) -> Result<Exposed> {
        Exposed::new(self, length, access)
    }

    /// Likewise for your own memory, whose address and length must be multiples of 8.
    pub fn expose_memory(&self, memory: Memory, access: Access) -> Result<Exposed> {
        Exposed::of_memory(self, memory, access)
    }

    /// Makes a handle for datagrams that leave by `port`. On RoCE this may wait for ARP;
    /// an [`AddressCache`](crate::AddressCache) makes it rare.
    pub fn address_handle(&self, port: u8, address: &AddressVector) -> Result<AddressHandle> {
        AddressHandle::new(self, port, address)
    }

    /// Its `ibv_pd`, which lives as long as it does. A soft device's has none.
    pub fn as_raw(&self) -> Option<NonNull<c_void>> {
        self.device().raw(self.handle())
    }

    /// # Safety
    ///
    /// `handle` is a domain of `device`, and outlives this and everything made in it.
    pub(crate) unsafe fn borrowed(device: &Device, handle: Handle, keeper: Keeper) -> Self {
        // SAFETY: the caller's promise is the same.
        Self(Arc::new(unsafe { Owned::borrowed(device, handle, Some(keeper)) }))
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
