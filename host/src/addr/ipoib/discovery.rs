//! IPv6 neighbour solicitations and advertisements (RFC 4861) with IPoIB's link addresses.
//!
//! It parses and builds them for `Neighbours`, as `arp` does for IPv4.

use std::net::Ipv6Addr;

use etherparse::icmpv6::{
    NeighborAdvertisementHeader, TYPE_NEIGHBOR_ADVERTISEMENT, TYPE_NEIGHBOR_SOLICITATION,
};
use etherparse::{
    EtherType, Icmpv6Header, Icmpv6Slice, Icmpv6Type, IpNumber, Ipv6Header, Ipv6Slice,
};
use zerocopy::{FromBytes, IntoBytes};

use super::frame::{LinkAddress, Malformed, Message, WireAddress, assemble, is_unicast, require};

pub(super) const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

/// The hop limit of every valid message, which proves that no router has forwarded it.
const HOP_LIMIT: u8 = 255;
const SOURCE_LINK: u8 = 1;
const TARGET_LINK: u8 = 2;

/// An address's solicited-node multicast group, to which solicitations for it are sent.
pub fn solicited_node(address: Ipv6Addr) -> Ipv6Addr {
    const PREFIX: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);
    Ipv6Addr::from_bits(PREFIX.to_bits() | address.to_bits() & 0xff_ffff)
}

pub(super) fn parse(payload: &[u8]) -> Result<Option<Message>, Malformed> {
    let packet = Ipv6Slice::from_slice(payload).map_err(|_| Malformed)?;
    let (header, inner) = (packet.header(), packet.payload());
    // RFC 6980 forbids neighbour discovery in fragments.
    if inner.ip_number != IpNumber::IPV6_ICMP || inner.fragmented {
        return Ok(None);
    }
    let icmp = Icmpv6Slice::from_slice(inner.payload).map_err(|_| Malformed)?;
    if !matches!(icmp.type_u8(), TYPE_NEIGHBOR_SOLICITATION | TYPE_NEIGHBOR_ADVERTISEMENT) {
        return Ok(None);
    }
    let (source, destination) = (header.source_addr(), header.destination_addr());
    require(header.hop_limit() == HOP_LIMIT && !source.is_multicast())?;
    require(icmp.is_checksum_valid(source.octets(), destination.octets()))?;
    let (&target, options) = icmp.payload().split_first_chunk::<16>().ok_or(Malformed)?;
    let target = target.into();
    require(is_unicast(target))?;
    match icmp.icmp_type() {
        Icmpv6Type::NeighborSolicitation => {
            let link = link_option(options, SOURCE_LINK)?;
            if source.is_unspecified() {
                require(link.is_none() && destination == solicited_node(destination))?;
            }
            Ok(Some(Message::Request { source: source.into(), link, target }))
        }
        Icmpv6Type::NeighborAdvertisement(flags) => {
            require(!(flags.solicited && destination.is_multicast()))?;
            let advertised = |link| Message::Advertisement {
                address: target,
                link,
                overrides: flags.r#override,
            };
            Ok(link_option(options, TARGET_LINK)?.map(advertised))
        }
        // A solicitation or an advertisement whose ICMP code is not 0.
        _ => Err(Malformed),
    }
}

/// Finds the link address option of kind `wanted`, and checks the length of every option. An option
/// starts with its kind and its length in units of 8 bytes. A link address follows after 2 bytes of
/// padding.
fn link_option(mut options: &[u8], wanted: u8) -> Result<Option<LinkAddress>, Malformed> {
    let mut found = None;
    while let &[kind, units, ..] = options {
        require(units != 0)?;
        let (option, rest) = options.split_at_checked(8 * usize::from(units)).ok_or(Malformed)?;
        if kind == wanted && found.is_none() {
            let address = WireAddress::ref_from_bytes(&option[4..]).map_err(|_| Malformed)?;
            found = Some(address.of_host()?);
        }
        options = rest;
    }
    require(options.is_empty())?;
    Ok(found)
}

pub(super) fn solicitation(own: LinkAddress, source: Ipv6Addr, target: Ipv6Addr) -> Vec<u8> {
    let ends = [source, solicited_node(target)];
    encode(Icmpv6Type::NeighborSolicitation, ends, target, SOURCE_LINK, own)
}

pub(super) fn advertisement(own: LinkAddress, address: Ipv6Addr, to: Ipv6Addr) -> Vec<u8> {
    let solicited = !to.is_multicast();
    let flags = NeighborAdvertisementHeader { router: false, solicited, r#override: true };
    encode(Icmpv6Type::NeighborAdvertisement(flags), [address, to], address, TARGET_LINK, own)
}

fn encode(
    kind: Icmpv6Type,
    ends: [Ipv6Addr; 2],
    target: Ipv6Addr,
    option: u8,
    own: LinkAddress,
) -> Vec<u8> {
    let [source, destination] = ends.map(|end| end.octets());
    let link = WireAddress::from(own);
    let body = [&target.octets()[..], &[option, 3, 0, 0], link.as_bytes()].concat();
    let icmp = Icmpv6Header::with_checksum(kind, source, destination, &body)
        .expect("40 bytes fit in a packet");
    let header = Ipv6Header {
        payload_length: (icmp.header_len() + body.len()) as u16,
        next_header: IpNumber::IPV6_ICMP,
        hop_limit: HOP_LIMIT,
        source,
        destination,
        ..Ipv6Header::default()
    };
    assemble(EtherType::IPV6, &[&header.to_bytes(), &icmp.to_bytes(), &body])
}
