//! What the transport knows of its port: how peers are addressed, and the P_Key table. It turns
//! address vectors and multicast groups into IP addresses, on RoCE by their GIDs and on a simulated
//! InfiniBand subnet by their LIDs.

use std::io;
use std::net::{IpAddr, Ipv4Addr};

use ibcm_mad::{AddressVector, Gid, Lid, Pkey};

use super::{DEFAULT_HOP_LIMIT, Route};
use crate::error::invalid;

/// LIDs from here up name multicast groups.
const FIRST_MULTICAST_LID: Lid = Lid(0xc000);

/// A multicast group's MGID and MLID. On RoCE the MLID is 0.
pub type Group = (Gid, Lid);

pub struct Port {
    pub addressing: Addressing,
    pub pkeys: Vec<Pkey>,
}

#[derive(Clone, Copy)]
pub enum Addressing {
    /// RoCE: a GID is an IP address, and this is ours.
    ByGid(IpAddr),
    /// A simulated InfiniBand subnet. The port has no LID while its cable is out.
    ByLid { map: LidMap, lid: Option<Lid>, gid: Gid },
}

/// Gives each port of a simulated subnet the loopback address 127.`network`.LID.
#[derive(Clone, Copy)]
pub struct LidMap {
    pub network: u8,
    /// The LMC. We assume that every port has the same one. All the LIDs of a port map to one
    /// address.
    pub mask_bits: u8,
}

impl LidMap {
    /// The address of the port that has `lid`, if a port can have it.
    pub fn address(self, lid: Lid) -> Option<IpAddr> {
        let [high, low] = (lid.0 >> self.mask_bits << self.mask_bits).to_be_bytes();
        let address = Ipv4Addr::new(127, self.network, high, low);
        (Lid(1)..FIRST_MULTICAST_LID).contains(&lid).then_some(address.into())
    }

    /// The IP group 239.`network`.MLID, if `lid` is an MLID.
    fn group_address(self, lid: Lid) -> Option<IpAddr> {
        let [high, low] = lid.0.to_be_bytes();
        let address = Ipv4Addr::new(239, self.network, high, low);
        (FIRST_MULTICAST_LID..Lid::PERMISSIVE).contains(&lid).then_some(address.into())
    }

    /// The low bits that tell the LIDs of one port apart.
    pub fn path_bits(self, lid: u16) -> u16 {
        lid & !(u16::MAX << self.mask_bits)
    }
}

impl Port {
    pub fn route(&self, vector: &AddressVector) -> io::Result<Route> {
        match self.addressing {
            Addressing::ByGid(local) => Route::new(vector, local),
            Addressing::ByLid { map, .. } => {
                let address = map.address(vector.lid).ok_or_else(|| {
                    invalid(format!("an ibsim device needs a unicast LID, not {}", vector.lid))
                })?;
                Ok(Route { address, traffic_class: 0, hop_limit: DEFAULT_HOP_LIMIT })
            }
        }
    }

    pub fn datagram_route(&self, vector: &AddressVector) -> io::Result<Route> {
        match (self.addressing, vector.global) {
            (Addressing::ByGid(local), _) => Route::for_datagrams(vector, local),
            (_, Some(global)) if global.gid_index != 0 => {
                Err(invalid("an ibsim device has only GID index 0".into()))
            }
            _ if vector.lid < FIRST_MULTICAST_LID => self.route(vector),
            (_, None) => Err(invalid(format!("the MLID {} needs a GRH with its MGID", vector.lid))),
            (_, Some(global)) => {
                let (_, address) = self.group(global.gid, vector.lid)?;
                Ok(Route { address, traffic_class: 0, hop_limit: 1 })
            }
        }
    }

    /// A group as this port knows it, and the IP group that carries it.
    pub fn group(&self, gid: Gid, lid: Lid) -> io::Result<(Group, IpAddr)> {
        match self.addressing {
            Addressing::ByGid(local) => {
                let address = gid.to_ip();
                let usable = address.is_multicast() && address.is_ipv4() == local.is_ipv4();
                usable.then_some(((gid, Lid(0)), address)).ok_or_else(|| {
                    invalid(format!(
                        "soft:{local} needs a multicast address of its IP version, not {address}"
                    ))
                })
            }
            Addressing::ByLid { map, .. } => {
                let address = map.group_address(lid).filter(|_| gid.0[0] == 0xff);
                address.map(|address| ((gid, lid), address)).ok_or_else(|| {
                    invalid(format!("a group needs a multicast GID and LID, not {gid} and {lid}"))
                })
            }
        }
    }

    /// Whether this is a simulated port that is down or has no LID.
    pub fn is_cut_off(&self) -> bool {
        matches!(self.addressing, Addressing::ByLid { lid: None, .. })
    }

    /// The key at `index`, unless that entry is empty.
    pub fn pkey(&self, index: u16) -> Option<Pkey> {
        self.pkeys.get(usize::from(index)).copied().filter(|pkey| pkey.is_valid())
    }

    /// Whether a packet with the P_Key `theirs` may reach a queue pair with the P_Key at `index`.
    /// As in rxe's `pkey_match`, both must name one partition, and at least one must be a full
    /// member.
    pub fn admits(&self, index: u16, theirs: Pkey) -> bool {
        self.pkey(index)
            .is_some_and(|ours| ours.same_partition(theirs) && (ours.is_full() || theirs.is_full()))
    }
}
