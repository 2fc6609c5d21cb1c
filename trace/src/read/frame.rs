//! Finds the MAD in one frame. It steps through the link layer and any tunnels to the BTH and DETH
//! of InfiniBand, RoCE v1 or RoCE v2. `frames` calls it for every frame.

use std::net::IpAddr;

use etherparse::{EtherType, IpNumber, LaxNetSlice, LaxSlicedPacket, TransportSlice};
use ibcm_mad::port::Direction;
use ibcm_mad::{Gid, Lid};

use super::headers::{Miss, skip, split};
use super::tunnel::{self, BRIDGED_ETHERNET, Inner};
use crate::{Endpoint, Time};

// The link types of pcap (`LINKTYPE_*`).
const ETHERNET: u32 = 1;
const RAW_IP: u32 = 101;
const COOKED: u32 = 113;
const ERF: u32 = 197;
const IPV4: u32 = 228;
const IPV6: u32 = 229;
const INFINIBAND: u32 = 247;
const COOKED_V2: u32 = 276;

const ROCE_V1: EtherType = EtherType(0x8915);
const ROCE_V2_PORT: u16 = 4791;

/// How many tunnels may be inside one another.
pub const MAX_TUNNELS: usize = 4;

/// A MAD, and what its frame says of it.
pub struct Found<'a> {
    pub bytes: &'a [u8; 256],
    /// The source, and the destination.
    pub ends: [Endpoint; 2],
    pub packet_id: Option<u64>,
    pub direction: Option<Direction>,
}

pub fn dissect(link_type: u32, frame: &[u8]) -> Result<Found<'_>, Miss> {
    let typed = |bytes, rest| network((EtherType(u16::from_be_bytes(bytes)), rest));
    match link_type {
        ETHERNET => network((BRIDGED_ETHERNET, frame)),
        COOKED => split::<16>(frame).and_then(|(&[.., a, b], rest)| typed([a, b], rest)),
        COOKED_V2 => split::<20>(frame).and_then(|(&[a, b, ..], rest)| typed([a, b], rest)),
        RAW_IP | IPV4 | IPV6 => network(tunnel::bare_ip(frame)?),
        ERF => erf(frame),
        INFINIBAND => infiniband(frame),
        other => Err(Miss::LinkType(other)),
    }
}

/// Tries each link type, for a hex dump, which names none. The headers before a MAD are too
/// specific to fit two of them.
pub fn dissect_any(frame: &[u8]) -> Result<Found<'_>, Miss> {
    const NEXT_IS_TRANSPORT: u8 = 0x1b;
    let typed = [ETHERNET, RAW_IP, COOKED, COOKED_V2, INFINIBAND].map(|it| dissect(it, frame));
    let starts_at_grh = matches!(frame, [0x60..=0x6f, _, _, _, _, _, NEXT_IS_TRANSPORT, ..]);
    let mut all = typed.into_iter().chain(starts_at_grh.then(|| roce_v1(frame)));
    let telling = all.find(|it| !matches!(it, Err(Miss::OtherTraffic | Miss::ShortHeaders)));
    telling.unwrap_or(Err(Miss::OtherTraffic))
}

/// How long a frame of an unknown link type is by its own headers, without a trailer.
pub fn stated_length(frame: &[u8]) -> Option<usize> {
    /// Where the EtherType and the payload are: in Ethernet with no, one and two VLAN tags, and
    /// in the two versions of Linux's cooked header.
    const LAYOUTS: [(usize, usize); 5] = [(12, 14), (16, 18), (20, 22), (14, 16), (0, 20)];
    const ARP_LENGTH: usize = 28;
    let of_ip = |packet: &[u8]| match *packet {
        [0x45..=0x4f, _, a, b, ..] => Some(usize::from(u16::from_be_bytes([a, b]))),
        [0x60..=0x6f, _, _, _, a, b, ..] => Some(40 + usize::from(u16::from_be_bytes([a, b]))),
        _ => None,
    };
    let with_layout = |(type_at, payload_at): (usize, usize)| {
        match EtherType(u16::from_be_bytes(*frame.get(type_at..)?.first_chunk()?)) {
            EtherType::IPV4 | EtherType::IPV6 | ROCE_V1 => of_ip(frame.get(payload_at..)?),
            EtherType::ARP => Some(ARP_LENGTH),
            _ => None,
        }
        .map(|length| payload_at + length)
    };
    LAYOUTS.into_iter().find_map(with_layout).or_else(|| of_ip(frame))
}

/// An ERF record has a clock of its own, finer than the file's: seconds in 32.32 fixed point.
pub fn own_time(link_type: u32, frame: &[u8]) -> Option<Time> {
    let stamp = u64::from_le_bytes(*frame.first_chunk().filter(|_| link_type == ERF)?);
    let nanos = ((stamp & 0xffff_ffff) * 1_000_000_000 + (1 << 31)) >> 32;
    (stamp != 0).then(|| Time(((stamp >> 32) * 1_000_000_000 + nanos) as i64))
}

fn erf(record: &[u8]) -> Result<Found<'_>, Miss> {
    const EXTENSION_FOLLOWS: u8 = 0x80;
    const TYPE_ETHERNET: u8 = 2;
    const TYPE_INFINIBAND: u8 = 21;
    let (header, mut rest) = split::<16>(record)?;
    let mut last_type = header[8];
    while last_type & EXTENSION_FOLLOWS != 0 {
        let (extension, after) = split::<8>(rest)?;
        (last_type, rest) = (extension[0], after);
    }
    let found = match header[8] & !EXTENSION_FOLLOWS {
        TYPE_INFINIBAND => infiniband(rest),
        TYPE_ETHERNET => dissect(ETHERNET, skip(rest, 2)?),
        _ => Err(Miss::OtherTraffic),
    }?;
    // ibcm's own captures store the direction in ERF's interface number.
    let direction = match (found.packet_id, header[9] & 3) {
        (None, 1) => Some(Direction::Sent),
        (None, 2) => Some(Direction::Received),
        _ => None,
    };
    Ok(Found { direction, ..found })
}

fn infiniband(packet: &[u8]) -> Result<Found<'_>, Miss> {
    const LOCAL: u8 = 2;
    const GLOBAL: u8 = 3;
    let (&[_, next, d0, d1, _, _, s0, s1], rest) = split(packet)?;
    let ends = [[s0, s1], [d0, d1]].map(|lid| Endpoint::Lid(Lid(u16::from_be_bytes(lid))));
    match next & 3 {
        LOCAL => transport(rest, ends, 0),
        GLOBAL => transport(skip(rest, 40)?, ends, 0),
        _ => Err(Miss::OtherTraffic),
    }
}

fn network((mut kind, mut bytes): Inner<'_>) -> Result<Found<'_>, Miss> {
    for _ in 0..=MAX_TUNNELS {
        if kind == BRIDGED_ETHERNET {
            let (&[.., a, b], rest) = split::<14>(bytes)?;
            (kind, bytes) = (EtherType(u16::from_be_bytes([a, b])), rest);
        }
        let packet = LaxSlicedPacket::from_ether_type(kind, bytes);
        let (ends, identification, payload): ([IpAddr; 2], _, _) = match &packet.net {
            Some(LaxNetSlice::Ipv4(ip)) => {
                let ends = [ip.header().source_addr(), ip.header().destination_addr()];
                (ends.map(Into::into), ip.header().identification(), ip.payload())
            }
            Some(LaxNetSlice::Ipv6(ip)) => {
                let ends = [ip.header().source_addr(), ip.header().destination_addr()];
                (ends.map(Into::into), 0, ip.payload())
            }
            _ => {
                return match packet.ether_payload() {
                    Some(inner) if inner.ether_type == ROCE_V1 => roce_v1(inner.payload),
                    _ if packet.stop_err.is_some() => Err(Miss::ShortHeaders),
                    _ => Err(Miss::OtherTraffic),
                };
            }
        };
        (kind, bytes) = match (&packet.transport, payload.ip_number) {
            (Some(TransportSlice::Udp(udp)), _) if udp.destination_port() == ROCE_V2_PORT => {
                return transport(udp.payload(), ends.map(Endpoint::Ip), identification);
            }
            (Some(TransportSlice::Udp(udp)), _) => {
                tunnel::in_udp(udp.destination_port(), udp.payload())
            }
            _ if payload.fragmented => Err(Miss::OtherTraffic),
            (_, IpNumber::GRE) => tunnel::in_gre(payload.payload),
            (_, IpNumber::IPV4 | IpNumber::IPV6) => tunnel::bare_ip(payload.payload),
            (None, _) if packet.stop_err.is_some() => Err(Miss::ShortHeaders),
            _ => Err(Miss::OtherTraffic),
        }?;
    }
    Err(Miss::TooManyTunnels)
}

fn roce_v1(packet: &[u8]) -> Result<Found<'_>, Miss> {
    let (source, rest) = split(skip(packet, 8)?)?;
    let (destination, rest) = split(rest)?;
    transport(rest, [source, destination].map(|gid| Endpoint::Ip(Gid(*gid).to_ip())), 0)
}

/// Takes the MAD from a packet that starts at its BTH. `identification` is that of IPv4, or 0.
fn transport(packet: &[u8], ends: [Endpoint; 2], identification: u16) -> Result<Found<'_>, Miss> {
    const UD_SEND: u8 = 0x64;
    const MANAGEMENT_QKEY: [u8; 4] = [0x80, 1, 0, 0];
    if split(packet)?.0 != &[UD_SEND] {
        return Err(Miss::OtherTraffic);
    }
    let (base, rest) = split::<12>(packet)?;
    let (datagram, rest) = split::<8>(rest)?;
    // A redirected class is served on another queue pair, under the same key.
    if !matches!(base[5..8], [0, 0, 0 | 1]) && datagram[..4] != MANAGEMENT_QKEY {
        return Err(Miss::OtherTraffic);
    }
    let (bytes, icrc) = rest.split_first_chunk().ok_or(Miss::ShortMad)?;
    let psn = u32::from_be_bytes([0, base[9], base[10], base[11]]);
    let id = u64::from(psn) << 16 | u64::from(identification);
    // In ibcm's own captures the PSN and the ICRC are zero, as umad shows neither.
    let was_on_a_wire = id != 0 || !icrc.starts_with(&[0; 4]);
    Ok(Found { bytes, ends, packet_id: was_on_a_wire.then_some(id), direction: None })
}
