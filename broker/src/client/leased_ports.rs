//! The ports that a client has on lease and is not using.

use std::collections::VecDeque;

use ibcm_cm_core::id::{Address, Binding, Sharing};
use ibcm_mad::ServiceId;
use ibcm_mad::cm::PortSpace;

use crate::leases::{BLOCK, Leases};

/// After a restart, the broker cannot take unused ports back from a client that is stopped.
const MAX_UNUSED: usize = 4 * BLOCK;

pub(super) struct LeasedPorts {
    pub leases: Leases,
    pools: Vec<Pool>,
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
        Self { leases, pools: Vec::new() }
    }

    pub fn take(&mut self, wildcard: Address, space: PortSpace) -> Option<Binding> {
        loop {
            let port = self.pool(wildcard, space).unused.pop_front()?;
            let (address, service_id) = (wildcard.with_port(port), ServiceId::of_port(space, port));
            let binding = Binding { address, service_id, port: None, sharing: Sharing::default() };
            if self.leases.take(&binding) {
                return Some(binding);
            }
        }
    }

    /// Returns false for a binding that is not leased, or no longer, and so is the broker's to free.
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

    /// Whether to ask for another block now. If so, it counts as asked for.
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
