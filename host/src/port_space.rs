//! The table of bound port numbers in each port space, which the kernel keeps for rdma_cm.
//!
//! Two bindings of one number conflict if their addresses overlap, unless both allow reuse and
//! neither listens. Linux's `cma_check_port` has the same rule.

use std::collections::hash_map::Entry;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use ibcm_cm_core::PortId;
use ibcm_cm_core::id::{Address, Binding, Sharing};
use ibcm_mad::ServiceId;
use ibcm_mad::cm::PortSpace;
use smallvec::SmallVec;

use crate::{Error, Result};

/// Linux's default, for as long as the host's own range cannot be read.
const USUAL_RANGE: RangeInclusive<u16> = 32768..=60999;
/// Nothing announces a change of the range.
const RANGE_LIFETIME: Duration = Duration::from_secs(1);

pub(crate) struct PortNumbers {
    taken: HashMap<ServiceId, SmallVec<[Holder; 1]>>,
    ephemeral: EphemeralRange,
    last_picked: u16,
}

struct Holder {
    binding: Binding,
    listens: bool,
}

/// An AF_IB listener takes IP requests too, for any address of its port.
fn overlap(one: &Binding, other: &Binding) -> bool {
    one.address.ip().is_some() != other.address.ip().is_some()
        || one.covers(&other.address)
        || other.covers(&one.address)
}

/// Reads `net.ipv4.ip_local_port_range`. Linux's `cma_alloc_any_port` also uses it for every
/// address family.
fn local_port_range() -> Option<RangeInclusive<u16>> {
    let text = std::fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").ok()?;
    let mut ends = text.split_whitespace().map(|end| end.parse().ok());
    Some(ends.next()??..=ends.next()??).filter(|range| !range.is_empty() && *range.start() > 0)
}

/// The host's range of ephemeral ports, read at its first use and then at most once a second.
#[derive(Default)]
pub struct EphemeralRange {
    range: Option<RangeInclusive<u16>>,
    /// When it must be read from the kernel again.
    until: Option<Instant>,
}

impl EphemeralRange {
    /// The range, unless it could never be read.
    pub fn get(&mut self) -> Option<RangeInclusive<u16>> {
        let now = Instant::now();
        if self.until.is_none_or(|until| until <= now) {
            self.range = local_port_range().or(self.range.take());
            self.until = Some(now + RANGE_LIFETIME);
        }
        self.range.clone()
    }
}

impl PortNumbers {
    pub fn new() -> Self {
        Self { taken: HashMap::default(), ephemeral: EphemeralRange::default(), last_picked: 0 }
    }

    /// Has the next pick read the host's range again.
    pub fn forget_range(&mut self) {
        self.ephemeral.until = None;
    }

    /// The next free port after the last one that was picked.
    fn pick(&mut self, space: PortSpace) -> Result<u16> {
        let range = self.ephemeral.get().unwrap_or(USUAL_RANGE);
        if !range.contains(&self.last_picked) {
            self.last_picked = rand::random_range(range.clone());
        }
        let mut in_turn =
            (self.last_picked..=*range.end()).skip(1).chain(*range.start()..=self.last_picked);
        let is_free = |&port: &u16| !self.taken.contains_key(&ServiceId::of_port(space, port));
        self.last_picked = in_turn.find(is_free).ok_or(Error::NoFreePort)?;
        Ok(self.last_picked)
    }

    /// Takes `address`, with a free port if it has port 0.
    pub fn take(
        &mut self,
        mut address: Address,
        space: PortSpace,
        port: Option<PortId>,
        sharing: Sharing,
    ) -> Result<Binding> {
        if address.wants_port() {
            address = address.with_port(self.pick(space)?);
        }
        let binding = Binding { address, service_id: address.service_id(space), port, sharing };
        self.hold(binding).map(|()| binding)
    }

    pub fn hold(&mut self, binding: Binding) -> Result<()> {
        let holders = self.taken.entry(binding.service_id).or_default();
        let shares = |held: &Holder| {
            binding.sharing.reuse_address && held.binding.sharing.reuse_address && !held.listens
        };
        if holders.iter().any(|held| overlap(&held.binding, &binding) && !shares(held)) {
            return Err(Error::AddressInUse(binding.address));
        }
        holders.push(Holder { binding, listens: false });
        Ok(())
    }

    /// Marks a binding as listening. It fails if another binding overlaps, as in Linux's
    /// `rdma_listen`.
    pub fn listen(&mut self, binding: &Binding) -> Result<()> {
        let holders = self.taken.get_mut(&binding.service_id).into_iter().flatten();
        match &mut holders.filter(|held| overlap(&held.binding, binding)).collect::<Vec<_>>()[..] {
            [only] => only.listens = true,
            _ => return Err(Error::AddressInUse(binding.address)),
        }
        Ok(())
    }

    pub fn has_wildcard_listener(&self) -> bool {
        self.taken.values().flatten().any(|held| held.listens && held.binding.port.is_none())
    }

    pub fn free(&mut self, binding: &Binding) {
        let Entry::Occupied(mut holders) = self.taken.entry(binding.service_id) else { return };
        match holders.get().iter().position(|held| held.binding == *binding) {
            Some(_) if holders.get().len() == 1 => _ = holders.remove(),
            Some(index) => _ = holders.get_mut().swap_remove(index),
            None => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(text: &str) -> Address {
        match text.parse::<std::net::SocketAddr>() {
            Ok(address) => address.into(),
            Err(_) => ibcm_cm_core::id::IbAddress::new(text.parse().unwrap(), 7).into(),
        }
    }

    fn both_fit(first: &str, second: &str) -> bool {
        let mut numbers = PortNumbers::new();
        numbers.take(address(first), PortSpace::Tcp, None, Sharing::default()).unwrap();
        numbers.take(address(second), PortSpace::Tcp, None, Sharing::default()).is_ok()
    }

    #[test]
    fn a_port_is_shared_only_by_addresses_that_do_not_overlap() {
        for (first, second, fit) in [
            ("192.0.2.1:7", "192.0.2.2:7", true),
            ("192.0.2.1:7", "192.0.2.1:8", true),
            ("0.0.0.0:7", "[2001:db8::1]:7", true),
            ("192.0.2.1:7", "192.0.2.1:7", false),
            ("192.0.2.1:7", "0.0.0.0:7", false),
            ("[::]:7", "192.0.2.1:7", false),
            ("[::]:7", "0.0.0.0:7", false),
            ("fe80::1", "fe80::2", true),
            ("fe80::1", "::", false),
            ("fe80::1", "192.0.2.1:7", false),
        ] {
            assert_eq!(
                (both_fit(first, second), both_fit(second, first)),
                (fit, fit),
                "{first} and {second}"
            );
        }
    }

    #[test]
    fn running_out_of_ports_fails_one_bind_until_one_is_freed() {
        let (mut numbers, any) = (PortNumbers::new(), address("0.0.0.0:0"));
        let all: Vec<_> = local_port_range()
            .unwrap()
            .map(|_| numbers.take(any, PortSpace::Tcp, None, Sharing::default()).unwrap())
            .collect();
        assert!(matches!(
            numbers.take(any, PortSpace::Tcp, None, Sharing::default()),
            Err(Error::NoFreePort)
        ));
        numbers.take(any, PortSpace::InfiniBand, None, Sharing::default()).unwrap();
        numbers.free(&all[100]);
        assert_eq!(numbers.take(any, PortSpace::Tcp, None, Sharing::default()).unwrap(), all[100]);
    }
}
