//! Tests of the packet format and the ICRC, against Linux's packets in `tests/traces` and against
//! random bytes.

use std::fs::{self, File};
use std::net::{IpAddr, SocketAddr};

use etherparse::{NetSlice, PacketBuilder, SlicedPacket, TransportSlice};
use pcap_file::pcap::PcapReader;
use proptest::collection::vec;
use proptest::prelude::*;

use crate::packet::{Extra, Header, MAX_PACKET, Operation};
use crate::{ROCE_UDP_PORT, icrc};

pub struct Recorded {
    pub ip_packet: Vec<u8>,
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub datagram: Vec<u8>,
}

pub fn recorded() -> Vec<Recorded> {
    const ETHERNET_HEADER: usize = 14;
    let mut all = Vec::new();
    let folder = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/traces")).unwrap();
    let paths = folder.map(|entry| entry.unwrap().path());
    for path in paths.filter(|path| path.extension().is_some_and(|end| end == "pcap")) {
        let mut reader = PcapReader::new(File::open(path).unwrap()).unwrap();
        while let Some(frame) = reader.next_packet() {
            let frame = frame.unwrap();
            let sliced = SlicedPacket::from_ethernet(frame.data()).unwrap();
            let (source, destination): (IpAddr, IpAddr) = match &sliced.net {
                Some(NetSlice::Ipv4(ip)) => {
                    (ip.header().source_addr().into(), ip.header().destination_addr().into())
                }
                Some(NetSlice::Ipv6(ip)) => {
                    (ip.header().source_addr().into(), ip.header().destination_addr().into())
                }
                _ => continue,
            };
            if let Some(TransportSlice::Udp(udp)) = sliced.transport
                && udp.destination_port() == ROCE_UDP_PORT
            {
                all.push(Recorded {
                    ip_packet: frame.data()[ETHERNET_HEADER..].to_vec(),
                    from: (source, udp.source_port()).into(),
                    to: (destination, ROCE_UDP_PORT).into(),
                    datagram: udp.payload().to_vec(),
                });
            }
        }
    }
    assert!(all.len() > 100, "only {} packets", all.len());
    all
}

fn trailer(datagram: &[u8]) -> Option<u32> {
    datagram.last_chunk().copied().map(u32::from_le_bytes)
}

#[test]
fn every_recorded_icrc_is_ours() {
    let all = recorded();
    for packet in &all {
        assert_eq!(icrc::of_ip_packet(&packet.ip_packet), trailer(&packet.datagram));
        assert!(icrc::verify(packet.from, packet.to, 0, &packet.datagram));
    }
    assert!(all.iter().any(|packet| packet.from.is_ipv4() && packet.ip_packet[4..6] != [0, 0]));
}

#[test]
fn every_recorded_packet_is_encoded_as_it_came() {
    for packet in recorded() {
        let (header, data) = Header::parse(&packet.datagram).unwrap();
        let mut buffer = [0xaa; MAX_PACKET];
        let (ours, start) = header.emit(data.len(), &mut buffer);
        ours[start..][..data.len()].copy_from_slice(data);
        let without_icrc = packet.datagram.len() - icrc::SIZE;
        assert_eq!(ours[..ours.len() - icrc::SIZE], packet.datagram[..without_icrc], "{header:?}");
    }
}

#[test]
fn linux_invalidates_the_keys_that_it_has_used() {
    let headers: Vec<_> =
        recorded().iter().map(|packet| Header::parse(&packet.datagram).unwrap().0).collect();
    let mut invalidating = headers.iter().filter(|it| it.opcode.extra == Extra::KeyToInvalidate);
    assert!(invalidating.any(|send| {
        headers
            .iter()
            .any(|it| it.opcode.operation == Operation::Write && it.remote.key == send.extra)
    }));
}

#[test]
fn an_ipv4_packet_is_taken_whether_or_not_it_may_be_fragmented_but_no_fragment_is() {
    let [from, to]: [std::net::SocketAddrV4; 2] =
        ["192.0.2.1:50000", "192.0.2.2:4791"].map(|it| it.parse().unwrap());
    for (flags, is_taken) in [(0x40, true), (0, true), (0x20, false)] {
        let mut packet = Vec::new();
        let builder = PacketBuilder::ipv4(from.ip().octets(), to.ip().octets(), 9);
        builder.udp(from.port(), to.port()).write(&mut packet, &[7; 40]).unwrap();
        packet[4..7].copy_from_slice(&[0x12, 0x34, flags]);
        let icrc = icrc::of_ip_packet(&packet).unwrap().to_le_bytes();
        let datagram = [&packet[28..packet.len() - 4], &icrc].concat();
        assert_eq!(icrc::verify(from.into(), to.into(), 0, &datagram), is_taken, "{flags:#x}");
    }
}

#[test]
fn corruption_slips_through_only_as_often_as_15_bits_allow() {
    const CONGESTION_MARKS: usize = 4;
    let (mut tried, mut missed) = (0, 0);
    for mut packet in recorded() {
        for index in (0..packet.datagram.len()).filter(|&index| index != CONGESTION_MARKS) {
            packet.datagram[index] ^= 1 << (index % 8);
            missed += usize::from(icrc::verify(packet.from, packet.to, 0, &packet.datagram));
            packet.datagram[index] ^= 1 << (index % 8);
            tried += 1;
        }
        assert!(!icrc::verify(packet.to, packet.from, 0, &packet.datagram));
    }
    assert!(missed <= tried >> 13, "{missed} of {tried}");
}

#[test]
fn ipv6_keeps_all_32_bits_and_ignores_what_routers_change() {
    let [from, to] =
        ["[2001:db8::1]:50000", "[2001:db8::2]:4791"].map(|text| text.parse().unwrap());
    let mut datagram = [7; 40];
    icrc::fill_in(from, to, 0, &mut datagram);
    let octets = |end: SocketAddr| ibcm_mad::Gid::from(end.ip()).0;
    let mut packet = Vec::new();
    let builder = PacketBuilder::ipv6(octets(from), octets(to), 9).udp(from.port(), to.port());
    builder.write(&mut packet, &datagram).unwrap();
    packet[1..4].fill(0x5a);
    assert_eq!(icrc::of_ip_packet(&packet), trailer(&datagram));
    assert!(icrc::verify(from, to, 0, &datagram));
    datagram[20] ^= 1;
    assert!(!icrc::verify(from, to, 0, &datagram));
}

proptest! {
    #[test]
    fn whatever_parses_survives_a_round_trip(code in 0..0x70u8, flags in 0..16u8, rest in vec(any::<u8>(), 0..80)) {
        let datagram = [&[code, flags << 4], &rest[..]].concat();
        prop_assert!(icrc::of_ip_packet(&datagram).is_none() || datagram.len() >= 44);
        crate::check_round_trip(&datagram);
    }
}
