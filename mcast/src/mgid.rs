//! Maps a group's address to its MGID, on InfiniBand and on RoCE. Every host must map it alike, so
//! these rules follow Linux's rdma_cm.

use std::net::{IpAddr, Ipv4Addr};

use ibcm_mad::cm::PortSpace;
use ibcm_mad::port::GidKind;
use ibcm_mad::{Gid, Pkey};

use crate::{GroupAddress, GroupError};

/// A transient group of link-local scope, as subnet managers make the broadcast group.
const IPOIB_PREFIX: u128 = 0xff12 << 112;
const IPV4_SIGNATURE: u16 = 0x4000;
const IPV6_SIGNATURE: u16 = 0x6000;
const IPOIB_SIGNATURE: u16 = 0x1b;
const UDP_SIGNATURE: u16 = 0x01;
const ASSIGNED_SIGNATURE: u16 = 0xa01b;

/// The MGID of a group on RoCE, which has no wildcards. IPv4 on RoCE v1 gets the prefix `ff0e`
/// (Linux: `cma_iboe_set_mgid`).
pub fn roce_mgid(address: GroupAddress, kind: GidKind) -> Result<Gid, GroupError> {
    let ip = match address {
        GroupAddress::Ip(ip) => ip.to_canonical(),
        GroupAddress::Gid(gid) => gid.to_ip(),
    };
    let mut gid = Gid::from(ip);
    match (ip, kind) {
        _ if !ip.is_multicast() => return Err(GroupError::NotMulticast(address)),
        (IpAddr::V6(_), GidKind::RoceV2) => return Err(GroupError::Ipv6OnRoceV2),
        (IpAddr::V6(_), _) | (_, GidKind::RoceV2) => {}
        (IpAddr::V4(_), _) => gid.0[..2].copy_from_slice(&[0xff, 0x0e]),
    }
    Ok(gid)
}

/// The MGID of a group on InfiniBand, or zero for a wildcard.
///
/// An IP address is mapped as IPoIB maps it, with another signature in the UDP port space. An IPv6
/// address with the signature `a01b` is an MGID that the SA assigned (Linux: `cma_set_mgid`).
pub fn infiniband_mgid(
    address: GroupAddress,
    space: PortSpace,
    pkey: Pkey,
) -> Result<Gid, GroupError> {
    let ip = match address {
        _ if address.is_wildcard() => return Ok(Gid::default()),
        GroupAddress::Gid(gid) if is_multicast(gid) => return Ok(gid),
        GroupAddress::Gid(_) => return Err(GroupError::NotMulticast(address)),
        GroupAddress::Ip(ip) => ip.to_canonical(),
    };
    let signature = if space == PortSpace::Udp { UDP_SIGNATURE } else { IPOIB_SIGNATURE };
    match ip {
        IpAddr::V4(Ipv4Addr::BROADCAST) if space == PortSpace::IpOverIb => Ok(broadcast_mgid(pkey)),
        _ if !ip.is_multicast() => Err(GroupError::NotMulticast(address)),
        IpAddr::V4(ip) => {
            Ok(mapped(IPV4_SIGNATURE | signature, pkey, (ip.to_bits() & 0x0fff_ffff).into()))
        }
        IpAddr::V6(ip) => match ip.segments() {
            [0xff10..=0xff1f, ASSIGNED_SIGNATURE, ..] => Ok(Gid(ip.octets())),
            _ => Ok(mapped(IPV6_SIGNATURE | signature, pkey, ip.to_bits() & ((1 << 80) - 1))),
        },
    }
}

pub(crate) fn broadcast_mgid(pkey: Pkey) -> Gid {
    mapped(IPV4_SIGNATURE | IPOIB_SIGNATURE, pkey, u32::MAX.into())
}

pub(crate) fn is_multicast(gid: Gid) -> bool {
    gid.0[0] == 0xff
}

fn mapped(signature: u16, pkey: Pkey, group: u128) -> Gid {
    let head = IPOIB_PREFIX | u128::from(signature) << 96 | u128::from(pkey.as_full().0) << 80;
    Gid((head | group).to_be_bytes())
}
