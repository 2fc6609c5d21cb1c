//! Which port numbers are taken, on which addresses.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::ops::RangeInclusive;

use ibcm_cm_id::covers;

use crate::{Error, Result};

/// Linux's default range.
const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;

pub(crate) struct PortNumbers {
    taken: HashMap<u16, Vec<SocketAddr>>,
    last_picked: u16,
}

impl PortNumbers {
    pub fn new() -> Self {
        Self { taken: HashMap::new(), last_picked: rand::random_range(EPHEMERAL) }
    }

    /// Takes `address`, with a free port if it has port 0.
    pub fn take(&mut self, mut address: SocketAddr) -> Result<SocketAddr> {
        if address.port() == 0 {
            let mut in_turn = (self.last_picked + 1..=*EPHEMERAL.end())
                .chain(*EPHEMERAL.start()..=self.last_picked);
            self.last_picked =
                in_turn.find(|port| !self.taken.contains_key(port)).ok_or(Error::NoFreePort)?;
            address.set_port(self.last_picked);
        }
        let holders = self.taken.entry(address.port()).or_default();
        if holders
            .iter()
            .any(|held| covers(held.ip(), address.ip()) || covers(address.ip(), held.ip()))
        {
            return Err(Error::AddressInUse(address));
        }
        holders.push(address);
        Ok(address)
    }

    pub fn free(&mut self, address: SocketAddr) {
        let Some(holders) = self.taken.get_mut(&address.port()) else { return };
        holders.retain(|&held| held != address);
        if holders.is_empty() {
            self.taken.remove(&address.port());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn both_fit(first: &str, second: &str) -> bool {
        let mut numbers = PortNumbers::new();
        numbers.take(first.parse().unwrap()).unwrap();
        numbers.take(second.parse().unwrap()).is_ok()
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
        let (mut numbers, any) = (PortNumbers::new(), "0.0.0.0:0".parse().unwrap());
        let all: Vec<_> = EPHEMERAL.map(|_| numbers.take(any).unwrap()).collect();
        assert!(matches!(numbers.take(any), Err(Error::NoFreePort)));
        numbers.free(all[100]);
        assert_eq!(numbers.take(any).unwrap(), all[100]);
    }
}
