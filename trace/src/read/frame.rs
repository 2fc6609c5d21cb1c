//! Finds the MAD in a frame.

use std::net::IpAddr;
use std::time::Duration;

use etherparse::{EtherType, LaxNetSlice, LaxSlicedPacket, TransportSlice};
use ibcm_mad::{Gid, Lid};

use crate::Endpoint;

pub const ETHERNET: u32 = 1;
const RAW_IP: u32 = 101;
const COOKED: u32 = 113;
const ERF: u32 = 197;
const IPV4: u32 = 228;
const IPV6: u32 = 229;
const INFINIBAND: u32 = 247;
const COOKED_V2: u32 = 276;

const ROCE_V1: EtherType = EtherType(0x8915);
const ROCE_V2_PORT: u16 = 4791;

/// A MAD, its source and its destination.
pub type Found = ([u8; 256], Endpoint, Endpoint);

/// Why a frame gives no MAD.
pub enum Miss {
    OtherTraffic,
    /// It ends before it is known what it holds.
    ShortHeaders,
    ShortMad,
    LinkType(u32),
}

fn split<const N: usize>(bytes: &[u8]) -> Result<(&[u8; N], &[u8]), Miss> {
    bytes.split_first_chunk().ok_or(Miss::ShortHeaders)
}

pub fn dissect(link_type: u32, frame: &[u8]) -> Result<Found, Miss> {
    match link_type {
        ETHERNET => split::<14>(frame).and_then(|(&[.., a, b], rest)| network([a, b], rest)),
        COOKED => split::<16>(frame).and_then(|(&[.., a, b], rest)| network([a, b], rest)),
        COOKED_V2 => split::<20>(frame).and_then(|(&[a, b, ..], rest)| network([a, b], rest)),
        RAW_IP | IPV4 | IPV6 => {
            let is_v4 = split::<1>(frame)?.0[0] >> 4 == 4;
            network(if is_v4 { EtherType::IPV4 } else { EtherType::IPV6 }.0.to_be_bytes(), frame)
        }
        ERF => erf(frame),
        INFINIBAND => infiniband(frame),
        other => Err(Miss::LinkType(other)),
    }
}

/// An ERF record has a clock of its own, finer than the file's: seconds in 32.32 fixed point.
pub fn own_time(link_type: u32, frame: &[u8]) -> Option<Duration> {
    let stamp = u64::from_le_bytes(*frame.first_chunk().filter(|_| link_type == ERF)?);
    let nanos = ((stamp & 0xffff_ffff) * 1_000_000_000 + (1 << 31)) >> 32;
    (stamp != 0).then(|| Duration::new(stamp >> 32, nanos as u32))
}

fn erf(record: &[u8]) -> Result<Found, Miss> {
    const EXTENSION_FOLLOWS: u8 = 0x80;
    const TYPE_ETHERNET: u8 = 2;
    const TYPE_INFINIBAND: u8 = 21;
    let (header, mut rest) = split::<16>(record)?;
    let mut last_type = header[8];
    while last_type & EXTENSION_FOLLOWS != 0 {
        let (extension, after) = split::<8>(rest)?;
        (last_type, rest) = (extension[0], after);
    }
    match header[8] & !EXTENSION_FOLLOWS {
        TYPE_INFINIBAND => infiniband(rest),
        TYPE_ETHERNET => dissect(ETHERNET, split::<2>(rest)?.1),
        _ => Err(Miss::OtherTraffic),
    }
}

fn infiniband(packet: &[u8]) -> Result<Found, Miss> {
    const LOCAL: u8 = 2;
    const GLOBAL: u8 = 3;
    let (&[_, next, d0, d1, _, _, s0, s1], rest) = split(packet)?;
    let [source, destination] =
        [[s0, s1], [d0, d1]].map(|lid| Endpoint::Lid(Lid(u16::from_be_bytes(lid))));
    match next & 3 {
        LOCAL => transport(rest, source, destination),
        GLOBAL => transport(split::<40>(rest)?.1, source, destination),
        _ => Err(Miss::OtherTraffic),
    }
}

fn network(ether_type: [u8; 2], bytes: &[u8]) -> Result<Found, Miss> {
    let packet = LaxSlicedPacket::from_ether_type(EtherType(u16::from_be_bytes(ether_type)), bytes);
    let ends: [IpAddr; 2] = match &packet.net {
        Some(LaxNetSlice::Ipv4(ip)) => {
            [ip.header().source_addr(), ip.header().destination_addr()].map(Into::into)
        }
        Some(LaxNetSlice::Ipv6(ip)) => {
            [ip.header().source_addr(), ip.header().destination_addr()].map(Into::into)
        }
        _ => {
            return match packet.ether_payload() {
                Some(inner) if inner.ether_type == ROCE_V1 => roce_v1(inner.payload),
                _ if packet.stop_err.is_some() => Err(Miss::ShortHeaders),
                _ => Err(Miss::OtherTraffic),
            };
        }
    };
    match &packet.transport {
        Some(TransportSlice::Udp(udp)) if udp.destination_port() == ROCE_V2_PORT => {
            transport(udp.payload(), Endpoint::Ip(ends[0]), Endpoint::Ip(ends[1]))
        }
        None if packet.stop_err.is_some() => Err(Miss::ShortHeaders),
        _ => Err(Miss::OtherTraffic),
    }
}

fn roce_v1(packet: &[u8]) -> Result<Found, Miss> {
    let (source, rest) = split(split::<8>(packet)?.1)?;
    let (destination, rest) = split(rest)?;
    transport(rest, Endpoint::Ip(Gid(*source).to_ip()), Endpoint::Ip(Gid(*destination).to_ip()))
}

fn transport(packet: &[u8], source: Endpoint, destination: Endpoint) -> Result<Found, Miss> {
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
    Ok((*rest.first_chunk().ok_or(Miss::ShortMad)?, source, destination))
}
