//! Strips the headers of tunnels and of a switch's port mirror: VXLAN, Geneve, GRE, ERSPAN and IP
//! in IP. `frame` then dissects the inner packet.

use etherparse::EtherType;

use super::headers::{Miss, skip, split};

/// The type that GRE and Geneve give a whole Ethernet frame.
pub const BRIDGED_ETHERNET: EtherType = EtherType(0x6558);

/// The type of the inner packet, and its bytes.
pub type Inner<'a> = (EtherType, &'a [u8]);

/// VXLAN (RFC 7348) or Geneve (RFC 8926), by the destination port.
pub fn in_udp(port: u16, payload: &[u8]) -> Result<Inner<'_>, Miss> {
    const VXLAN: u16 = 4789;
    const LINUX_VXLAN: u16 = 8472;
    const GENEVE: u16 = 6081;
    match port {
        VXLAN | LINUX_VXLAN => Ok((BRIDGED_ETHERNET, skip(payload, 8)?)),
        GENEVE => {
            let (&[first, _, a, b, ..], rest) = split::<8>(payload)?;
            let options = 4 * usize::from(first & 0x3f);
            Ok((EtherType(u16::from_be_bytes([a, b])), skip(rest, options)?))
        }
        _ => Err(Miss::OtherTraffic),
    }
}

/// GRE (RFC 2890), which ERSPAN also uses.
pub fn in_gre(payload: &[u8]) -> Result<Inner<'_>, Miss> {
    const CHECKSUM: u8 = 0x80;
    const KEY: u8 = 0x20;
    const SEQUENCE: u8 = 0x10;
    const ERSPAN_1_OR_2: u16 = 0x88be;
    const ERSPAN_3: u16 = 0x22eb;
    let (&[flags, _, a, b], rest) = split(payload)?;
    let rest = skip(rest, 4 * (flags & (CHECKSUM | KEY | SEQUENCE)).count_ones() as usize)?;
    match u16::from_be_bytes([a, b]) {
        // Type I has no sequence number, and no header of its own.
        ERSPAN_1_OR_2 if flags & SEQUENCE == 0 => Ok((BRIDGED_ETHERNET, rest)),
        ERSPAN_1_OR_2 => Ok((BRIDGED_ETHERNET, skip(rest, 8)?)),
        ERSPAN_3 => in_erspan_3(rest),
        other => Ok((EtherType(other), rest)),
    }
}

fn in_erspan_3(payload: &[u8]) -> Result<Inner<'_>, Miss> {
    const IP_PACKET: u8 = 2;
    let (&[.., frame_type, last], rest) = split::<12>(payload)?;
    let has_subheader = last & 1 != 0;
    let rest = skip(rest, if has_subheader { 8 } else { 0 })?;
    if frame_type >> 2 & 0x1f == IP_PACKET { bare_ip(rest) } else { Ok((BRIDGED_ETHERNET, rest)) }
}

/// A packet that begins at its IP header.
pub fn bare_ip(packet: &[u8]) -> Result<Inner<'_>, Miss> {
    match split::<1>(packet)?.0[0] >> 4 {
        4 => Ok((EtherType::IPV4, packet)),
        6 => Ok((EtherType::IPV6, packet)),
        _ => Err(Miss::OtherTraffic),
    }
}
