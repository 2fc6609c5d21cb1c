//! Address handles, which tell a UD queue pair where a datagram goes, and a cache of them.
//!
//! Creating a handle is slow, so whoever answers many peers looks their handles up in an
//! `AddressCache`. A posted send keeps a clone of its handle until it has been polled.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ibcm_mad::{AddressVector, Qpn};
use ibcm_sys::{Cache, Mutex};

use crate::backend::{Handle, Object};
use crate::owned::Owned;
use crate::{Domain, Error, Result};

/// How long the cache keeps a handle. On RoCE a handle holds the neighbour's MAC address, which may
/// change.
const LIFETIME: Duration = Duration::from_secs(10);

/// An address handle (`ibv_ah`): the device's record of the path to a port or a group.
/// Clones are equal.
#[doc(alias("ibv_ah", "ah", "ibv_destroy_ah"))]
#[derive(Clone)]
pub struct AddressHandle(Arc<Owned<Domain>>);

impl Domain {
    /// Makes a handle for datagrams that leave by `port`. On RoCE this may wait for ARP;
    /// an [`AddressCache`] makes it rare.
    ///
    /// # Errors
    ///
    /// [`Error::Device`] if the device refuses the port or the address, or cannot reach the
    /// neighbour.
    #[doc(alias = "ibv_create_ah")]
    pub fn address_handle(&self, port: u8, address: &AddressVector) -> Result<AddressHandle> {
        let device = self.device();
        // SAFETY: the domain is live.
        let handle = unsafe { device.backend().create_address(self.handle(), port, address) }
            .map_err(|cause| Error::system("make an address handle for this destination", cause))?;
        // SAFETY: the handle is new, and of this kind and device.
        let owned = unsafe { Owned::new(device, Object::Address, handle, self.clone()) };
        Ok(AddressHandle(Arc::new(owned)))
    }
}

impl AddressHandle {
    /// The domain whose queue pairs take it.
    #[inline]
    pub fn domain(&self) -> &Domain {
        self.0.dependencies()
    }

    #[inline]
    pub(crate) fn handle(&self) -> Handle {
        self.0.handle()
    }
}

impl PartialEq for AddressHandle {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for AddressHandle {}

impl fmt::Debug for AddressHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AddressHandle").field(&self.handle()).finish()
    }
}

/// Where a datagram goes: the `ud` part of an `ibv_send_wr`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Destination {
    /// The path to the port or group.
    pub handle: AddressHandle,
    /// The queue pair there; for a group, 0xFFFFFF.
    #[doc(alias = "remote_qpn")]
    pub qpn: Qpn,
    /// The Q_Key of that queue pair. With bit 31 set, the device sends the sender's own instead.
    #[doc(alias = "remote_qkey")]
    pub qkey: u32,
}

/// A cache of one port's most recently used address handles. Each expires after 10 seconds.
#[derive(Debug)]
pub struct AddressCache {
    domain: Domain,
    port: u8,
    handles: Cache<AddressVector, AddressHandle>,
}

impl AddressCache {
    /// An empty cache for `capacity` handles, or for one if that is 0.
    pub fn new(domain: &Domain, port: u8, capacity: usize) -> Self {
        Self { domain: domain.clone(), port, handles: Cache::new(capacity.max(1)) }
    }

    /// The handle for `address`, from the cache or newly made. It stays valid after the cache has
    /// evicted it.
    ///
    /// # Errors
    ///
    /// On a miss, it fails as [`Domain::address_handle`] does. A failure is not cached.
    pub fn get(&mut self, address: &AddressVector) -> Result<AddressHandle> {
        self.get_at(Instant::now(), address)
    }

    /// Looks a handle up as [`get`](Self::get) does, but releases the lock while the device makes a
    /// new one, which may wait for ARP.
    #[doc(hidden)]
    pub fn get_shared(cache: &Mutex<Self>, address: &AddressVector) -> Result<AddressHandle> {
        let (now, mut locked) = (Instant::now(), cache.lock());
        if let Some(handle) = locked.handles.get(now, address) {
            return Ok(handle.clone());
        }
        let (domain, port) = (locked.domain.clone(), locked.port);
        locked.handles.remove(address);
        drop(locked);
        let handle = domain.address_handle(port, address)?;
        cache.lock().handles.insert(*address, handle.clone(), now + LIFETIME);
        Ok(handle)
    }

    pub(crate) fn get_at(
        &mut self,
        now: Instant,
        address: &AddressVector,
    ) -> Result<AddressHandle> {
        if let Some(handle) = self.handles.get(now, address) {
            return Ok(handle.clone());
        }
        // An expired handle is freed first, and even if no new one can be made.
        self.handles.remove(address);
        let handle = self.domain.address_handle(self.port, address)?;
        self.handles.insert(*address, handle.clone(), now + LIFETIME);
        Ok(handle)
    }
}
