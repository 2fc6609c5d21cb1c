//! A client's pool of leased port numbers that it is not using.
//!
//! A bind to port 0 of a wildcard takes one from here, with no call to the broker. `crate::leases`
//! has the shared table in which the client marks a port as in use.

use std::collections::VecDeque;

use ibcm_cm_core::id::{Address, Binding, Sharing};
use ibcm_host::EphemeralRange;
use ibcm_mad::ServiceId;
use ibcm_mad::cm::PortSpace;

use crate::leases::{BLOCK, Leases};

/// The most unused ports that a pool keeps. The limit matters after a restart, when the broker
/// cannot take them back from a client that is stopped.
const MAX_UNUSED: usize = 4 * BLOCK;

pub(super) struct LeasedPorts {
    pub leases: Leases,
    pools: Vec<Pool>,
    range: EphemeralRange,
}

/// The ports of one address family and port space.
struct Pool {
    name: (Address, PortSpace),
    /// Longest unused first. The broker may have revoked any of them.
    unused: VecDeque<u16>,
    is_awaiting_block: bool,
}

impl LeasedPorts {
    pub fn new(leases: Leases) -> Self {
        Self { leases, pools: Vec::new(), range: EphemeralRange::default() }
    }

    pub fn take(&mut self, wildcard: Address, space: PortSpace) -> Option<Binding> {
        // The host's range may have changed since the ports were leased.
        let range = self.range.get().unwrap_or(0..=u16::MAX);
        loop {
            let port = self.pool(wildcard, space).unused.pop_front()?;
            let (address, service_id) = (wildcard.with_port(port), ServiceId::of_port(space, port));
            let binding = Binding { address, service_id, port: None, sharing: Sharing::default() };
            if range.contains(&port) && self.leases.take(&binding) {
                return Some(binding);
            }
        }
    }

    /// Returns a port to its pool. If the result is false, the port is not on lease, and the caller
    /// must ask the broker to release it.
    pub fn give_back(&mut self, binding: &Binding) -> bool {
        let space = PortSpace::from((binding.service_id.0 >> 16) as u16);
        let name = (binding.address.wildcard(), space);
        let pool = self.pools.iter_mut().find(|pool| pool.name == name);
        let Some(pool) = pool.filter(|pool| pool.unused.len() < MAX_UNUSED) else {
            self.leases.keep(binding);
            return false;
        };
        let is_leased = self.leases.give_back(binding);
        if is_leased {
            pool.unused.push_back(binding.service_id.port());
        }
        is_leased
    }

    /// Returns whether to ask for another block of ports. It is true only once for each block.
    pub fn should_ask(&mut self, wildcard: Address, space: PortSpace) -> bool {
        let pool = self.pool(wildcard, space);
        pool.unused.len() < BLOCK / 2 && !std::mem::replace(&mut pool.is_awaiting_block, true)
    }

    pub fn add_block(&mut self, wildcard: Address, space: PortSpace, ports: Vec<u16>) {
        let pool = self.pool(wildcard, space);
        pool.unused.extend(ports);
        pool.is_awaiting_block = false;
    }

    fn pool(&mut self, wildcard: Address, space: PortSpace) -> &mut Pool {
        let name = (wildcard, space);
        let index = self.pools.iter().position(|pool| pool.name == name).unwrap_or_else(|| {
            self.pools.push(Pool { name, unused: VecDeque::new(), is_awaiting_block: false });
            self.pools.len() - 1
        });
        &mut self.pools[index]
    }
}
