//! The table of a client's leased port numbers, in memory that it shares with the broker. A lease
//! lets the client bind an ephemeral port with no call to the broker.
//!
//! To the broker, a leased port is one more binding of the client's. The client takes it and gives
//! it back by changing one byte, and the broker revokes an unused one by changing the same byte. So
//! neither waits for the other, and a client that writes nonsense can only lose its own ports.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

use ibcm_cm_core::id::{Address, Binding, Sharing};
use ibcm_mad::cm::PortSpace;
use ibcm_sys::Mapping;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};

/// How many ports the broker leases at a time.
pub(crate) const BLOCK: usize = 32;

const SPACES: [PortSpace; 3] = [PortSpace::Tcp, PortSpace::Udp, PortSpace::InfiniBand];
/// A byte for each port of each space. Only the pages that are used take memory.
const SIZE: usize = SPACES.len() << 16;
/// A leased port's byte is 1 for IPv4, 2 for IPv6 or 3 for AF_IB. This bit is added while the
/// client uses the port.
const IN_USE: u8 = 0x80;
const NOT_LEASED: u8 = 0;

pub(crate) struct Leases(Mapping<AtomicU8>);

/// Whether a lease can serve this bind.
pub(crate) fn is_leasable(address: Address, space: PortSpace, sharing: Sharing) -> bool {
    address == address.wildcard() && sharing == Sharing::default() && SPACES.contains(&space)
}

impl Leases {
    /// An empty table, and the file to pass to its client, who cannot change its size.
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let file = memfd_create("ibcm-leases", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&file, SIZE as u64)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::open(&file)?, file))
    }

    pub fn open(file: impl AsFd) -> io::Result<Self> {
        Mapping::new(file, SIZE).map(Self)
    }

    /// The broker leases a port.
    pub fn grant(&self, binding: &Binding) {
        if let Some((byte, family)) = self.byte(binding) {
            byte.store(family, SeqCst);
        }
    }

    /// The broker ends the lease, unless the port is in use.
    pub fn revoke(&self, binding: &Binding) -> bool {
        self.change(binding, |family| (family, NOT_LEASED))
    }

    /// The client starts to use the port, unless it has been revoked.
    pub fn take(&self, binding: &Binding) -> bool {
        self.change(binding, |family| (family, family | IN_USE))
    }

    /// The client stops using the port. It returns false for a binding that is not leased.
    pub fn give_back(&self, binding: &Binding) -> bool {
        self.change(binding, |family| (family | IN_USE, family))
    }

    /// The client makes a port that it is using an ordinary binding, which it must release.
    pub fn keep(&self, binding: &Binding) {
        self.change(binding, |family| (family | IN_USE, NOT_LEASED));
    }

    fn change(&self, binding: &Binding, from_and_to: impl FnOnce(u8) -> (u8, u8)) -> bool {
        self.byte(binding).is_some_and(|(byte, family)| {
            let (from, to) = from_and_to(family);
            byte.compare_exchange(from, to, SeqCst, SeqCst).is_ok()
        })
    }

    /// The binding's byte in the table and the code of its address family, if it can be leased.
    fn byte(&self, binding: &Binding) -> Option<(&AtomicU8, u8)> {
        let Binding { address, service_id, sharing, .. } = *binding;
        let space = SPACES.iter().position(|&it| u64::from(u16::from(it)) == service_id.0 >> 16)?;
        let family = address.ip().map_or(3, |ip| if ip.is_ipv4() { 1 } else { 2 });
        is_leasable(address.with_port(0), SPACES[space], sharing)
            .then(|| (&self.0[space << 16 | usize::from(service_id.port())], family))
    }
}
