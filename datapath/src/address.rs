//! Where datagrams go: address handles, and a cache of them.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ibcm_mad::{AddressVector, Qpn};

use crate::owned::Owned;
use crate::seam::{Handle, Object};
use crate::{Domain, Error, Result};

/// On RoCE a handle holds the neighbour's MAC address, which may change.
const LIFETIME: Duration = Duration::from_secs(10);

/// The device's record of the way to a port or a group. Clones are equal.
#[derive(Clone)]
pub struct AddressHandle(Arc<Owned<Domain>>);

impl AddressHandle {
    pub(crate) fn new(domain: &Domain, port: u8, address: &AddressVector) -> Result<Self> {
        let device = domain.device();
        // SAFETY: the domain is live.
        let handle = unsafe { device.backend().create_address(domain.handle(), port, address) }
            .map_err(|cause| Error::system("make an address handle for this destination", cause))?;
        // SAFETY: the handle is new, and of this kind and device.
        Ok(Self(Arc::new(unsafe { Owned::new(device, Object::Address, handle, domain.clone()) })))
    }

    /// The domain whose queue pairs take it.
    #[inline]
    pub fn domain(&self) -> &Domain {
        self.0.needs()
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

/// All that a datagram needs to arrive.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Destination {
    /// The way to the port or group.
    pub handle: AddressHandle,
    /// The queue pair there; for a group, 0xFFFFFF.
    pub qpn: Qpn,
    /// Its Q_Key. With bit 31 set, the device sends the sender's own instead.
    pub qkey: u32,
}

/// The address handles of one port that were used last. Each is made anew after 10 seconds.
#[derive(Debug)]
pub struct AddressCache {
    domain: Domain,
    port: u8,
    capacity: usize,
    entries: HashMap<AddressVector, Entry>,
    uses: u64,
}

#[derive(Debug)]
struct Entry {
    handle: AddressHandle,
    expiry: Instant,
    last_use: u64,
}

impl AddressCache {
    /// An empty cache for `capacity` handles, or for one if that is 0.
    pub fn new(domain: &Domain, port: u8, capacity: usize) -> Self {
        Self { domain: domain.clone(), port, capacity, entries: HashMap::new(), uses: 0 }
    }

    /// The handle for `address`. It stays valid after the cache has let go of it.
    pub fn get(&mut self, address: &AddressVector) -> Result<AddressHandle> {
        self.get_at(Instant::now(), address)
    }

    pub(crate) fn get_at(
        &mut self,
        now: Instant,
        address: &AddressVector,
    ) -> Result<AddressHandle> {
        self.uses += 1;
        if let Some(entry) = self.entries.get_mut(address).filter(|entry| now < entry.expiry) {
            entry.last_use = self.uses;
            return Ok(entry.handle.clone());
        }
        self.entries.remove(address);
        let handle = self.domain.address_handle(self.port, address)?;
        // A search here, beside a system call, spares each hit the upkeep of an order.
        if self.entries.len() >= self.capacity
            && let Some((&oldest, _)) = self.entries.iter().min_by_key(|(_, entry)| entry.last_use)
        {
            self.entries.remove(&oldest);
        }
        let entry = Entry { handle: handle.clone(), expiry: now + LIFETIME, last_use: self.uses };
        self.entries.insert(*address, entry);
        Ok(handle)
    }
}
