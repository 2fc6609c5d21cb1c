//! IPoIB's header and link address, and what ARP and neighbour discovery have in common.
//!
//! `arp` and `discovery` both parse into a `Message`, so `Neighbours` treats IPv4 and IPv6 alike.

use std::net::{IpAddr, Ipv4Addr};

use etherparse::EtherType;
use ibcm_mad::{Gid, Qpn};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub(super) const BROADCAST: IpAddr = IpAddr::V4(Ipv4Addr::BROADCAST);

/// Where a host receives IP datagrams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinkAddress {
    /// Its interface's queue pair.
    pub qpn: Qpn,
    /// Its port.
    pub gid: Gid,
}

#[derive(Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct WireAddress {
    flags: u8,
    qpn: [u8; 3],
    gid: [u8; 16],
}

impl From<LinkAddress> for WireAddress {
    fn from(link: LinkAddress) -> Self {
        let [_, qpn @ ..] = link.qpn.0.to_be_bytes();
        // A flag would invite connected-mode peers to connect.
        Self { flags: 0, qpn, gid: link.gid.0 }
    }
}

impl WireAddress {
    /// Parses a host's link address. It refuses QP0, QP1 and multicast, so that a forged request
    /// cannot direct our answer there.
    pub fn of_host(&self) -> Result<LinkAddress, Malformed> {
        let [high, middle, low] = self.qpn;
        let (qpn, gid) = (Qpn(u32::from_be_bytes([0, high, middle, low])), Gid(self.gid));
        require(qpn > Qpn::GENERAL_SERVICES && qpn != Qpn::MULTICAST)?;
        require(!gid.is_zero() && gid.0[0] != 0xff)?;
        Ok(LinkAddress { qpn, gid })
    }
}

pub(super) enum Message {
    /// Who has `target`? The source is unspecified in a probe for duplicates.
    Request { source: IpAddr, link: Option<LinkAddress>, target: IpAddr },
    /// An answer or an announcement.
    Advertisement { address: IpAddr, link: LinkAddress, overrides: bool },
}

pub(super) struct Malformed;

pub(super) fn require(condition: bool) -> Result<(), Malformed> {
    if condition { Ok(()) } else { Err(Malformed) }
}

pub(super) fn is_unicast(address: IpAddr) -> bool {
    !address.is_unspecified() && !address.is_multicast() && address != BROADCAST
}

pub(super) fn assemble(kind: EtherType, payload: &[&[u8]]) -> Vec<u8> {
    let [high, low] = kind.0.to_be_bytes();
    [&[high, low, 0, 0][..]].iter().chain(payload).copied().flatten().copied().collect()
}
