//! What the transport knows of its port: how peers are addressed, and its partitions.

use std::io;
use std::net::{IpAddr, Ipv4Addr};

use ibcm_mad::{AddressVector, Lid, Pkey};

use super::{DEFAULT_HOP_LIMIT, Route, invalid};

/// LIDs from here up name multicast groups.
const FIRST_MULTICAST_LID: Lid = Lid(0xc000);

pub struct Port {
    pub addressing: Addressing,
    pub pkeys: Vec<Pkey>,
}

#[derive(Clone, Copy)]
pub enum Addressing {
    /// RoCE: a GID is an IP address, and this is ours.
    ByGid(IpAddr),
    /// A simulated InfiniBand subnet.
    ByLid(LidMap),
}

/// Gives each port of a simulated subnet the loopback address 127.`network`.LID.
#[derive(Clone, Copy)]
pub struct LidMap {
    pub network: u8,
    /// Every port is taken to have as many LIDs as ours, and all of them share an address.
    pub mask_bits: u8,
}

impl LidMap {
    /// The address of the port that has `lid`, if a port can have it.
    pub fn address(self, lid: Lid) -> Option<IpAddr> {
        let [high, low] = (lid.0 >> self.mask_bits << self.mask_bits).to_be_bytes();
        let address = Ipv4Addr::new(127, self.network, high, low);
        (Lid(1)..FIRST_MULTICAST_LID).contains(&lid).then_some(address.into())
    }
}

impl Port {
    pub fn route(&self, vector: &AddressVector) -> io::Result<Route> {
        match self.addressing {
            Addressing::ByGid(local) => Route::new(vector, local),
            Addressing::ByLid(map) => {
                let address = map.address(vector.lid).ok_or_else(|| {
                    invalid(format!("an ibsim device needs a unicast LID, not {}", vector.lid))
                })?;
                Ok(Route { address, traffic_class: 0, hop_limit: DEFAULT_HOP_LIMIT })
            }
        }
    }

    /// The key at `index`, unless that entry is empty.
    pub fn pkey(&self, index: u16) -> Option<Pkey> {
        self.pkeys.get(usize::from(index)).copied().filter(|pkey| pkey.is_valid())
    }

    /// Whether a packet with the key `theirs` may reach a queue pair with the key at `index`.
    pub fn admits(&self, index: u16, theirs: Pkey) -> bool {
        self.pkey(index)
            .is_some_and(|ours| ours.same_partition(theirs) && (ours.is_full() || theirs.is_full()))
    }
}
