//! Parses and builds ARP packets with IPoIB's 20-byte link addresses, for `Neighbours`.

use std::net::{IpAddr, Ipv4Addr};

use etherparse::EtherType;
use zerocopy::big_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::frame::{LinkAddress, Malformed, Message, WireAddress, assemble, is_unicast, require};

/// The start of every packet: hardware type InfiniBand, protocol IPv4, and their address lengths.
const FORMAT: [u8; 6] = [0, 32, 0x08, 0x00, 20, 4];
const REQUEST: u16 = 1;
const REPLY: u16 = 2;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Packet {
    format: [u8; 6],
    operation: U16,
    sender_link: WireAddress,
    sender: [u8; 4],
    target_link: WireAddress,
    target: [u8; 4],
}

pub(super) fn parse(payload: &[u8]) -> Result<Option<Message>, Malformed> {
    let (packet, _padding) = Packet::ref_from_prefix(payload).map_err(|_| Malformed)?;
    require(packet.format == FORMAT)?;
    let link = packet.sender_link.of_host()?;
    let (source, target) = (IpAddr::from(packet.sender), IpAddr::from(packet.target));
    match packet.operation.get() {
        REQUEST if source != target => {
            require(is_unicast(source) || source.is_unspecified())?;
            Ok(Some(Message::Request { source, link: Some(link), target }))
        }
        REQUEST | REPLY => {
            require(is_unicast(source))?;
            Ok(Some(Message::Advertisement { address: source, link, overrides: true }))
        }
        _ => Ok(None),
    }
}

/// Builds a request. With `source` equal to `target`, it is an announcement (a gratuitous ARP).
pub(super) fn request(own: LinkAddress, source: Ipv4Addr, target: Ipv4Addr) -> Vec<u8> {
    encode(REQUEST, (own, source), (WireAddress::default(), target))
}

pub(super) fn reply(
    own: (LinkAddress, Ipv4Addr),
    link: LinkAddress,
    requester: Ipv4Addr,
) -> Vec<u8> {
    encode(REPLY, own, (link.into(), requester))
}

fn encode(
    operation: u16,
    (own, sender): (LinkAddress, Ipv4Addr),
    (target_link, target): (WireAddress, Ipv4Addr),
) -> Vec<u8> {
    let packet = Packet {
        format: FORMAT,
        operation: operation.into(),
        sender_link: own.into(),
        sender: sender.octets(),
        target_link,
        target: target.octets(),
    };
    assemble(EtherType::ARP, &[packet.as_bytes()])
}
