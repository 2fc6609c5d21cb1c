//! In the place of the hosts of a public capture, we ask and answer as they did.
//!
//! There are two differences, both because those hosts ran IPoIB's connected mode:
//! - Their link addresses have the flag 0x80, and ours have none: neither our own nor the requester's,
//!   which an ARP reply repeats. The flag is under an ICMPv6 checksum, so that differs with it.
//! - The advertisement travelled over a connection. Ours goes to the queue pair that the
//!   solicitation names.

use std::fs::File;
use std::net::IpAddr;
use std::path::Path;
use std::task::Poll;
use std::time::{Duration, Instant};

use ibcm_host::addr::ipoib::{LinkAddress, Neighbours, To};
use ibcm_mad::{Gid, Qpn};
use ibcm_test_kit::erf::{self, Datagram};
use pcap_file::pcap::PcapReader;

const CAPTURE: &str = "infiniband.pcap";
// Where in a frame the sender's link address, and ARP's second one, begin.
const ARP_SENDER: usize = 12;
const ARP_TARGET: usize = 36;
const ND_LINK: usize = 72;

fn is_arp(frame: &[u8]) -> bool {
    frame.starts_with(&[0x08, 0x06])
}

fn is_discovery(frame: &[u8]) -> bool {
    frame.starts_with(&[0x86, 0xdd]) && frame[10] == 58 && matches!(frame[44], 135 | 136)
}

fn ipoib_datagrams() -> Vec<Datagram> {
    erf::datagrams(CAPTURE).into_iter().filter(|datagram| datagram.destination_qpn > 1).collect()
}

/// The payloads of reliable "send only" packets without a global route header.
fn connected_frames() -> Vec<Vec<u8>> {
    let path = Path::new(&std::env::var_os("IBCM_CAPTURES").unwrap()).join(CAPTURE);
    let mut reader = PcapReader::new(File::open(path).unwrap()).unwrap();
    let mut frames = Vec::new();
    while let Some(record) = reader.next_raw_packet() {
        let packet = &record.unwrap().data[16..];
        if packet[1] & 3 == 2 && packet[8] == 0x04 {
            let words = usize::from(u16::from_be_bytes([packet[4], packet[5]]) & 0x7ff);
            frames.push(packet[20..4 * words - 4 - usize::from(packet[9] >> 4 & 3)].to_vec());
        }
    }
    frames
}

fn link_at(frame: &[u8], at: usize) -> LinkAddress {
    let qpn = Qpn(u32::from_be_bytes([0, frame[at + 1], frame[at + 2], frame[at + 3]]));
    LinkAddress { qpn, gid: Gid(frame[at + 4..at + 20].try_into().unwrap()) }
}

fn ip_at<const N: usize>(frame: &[u8], at: usize) -> IpAddr
where
    IpAddr: From<[u8; N]>,
{
    <[u8; N]>::try_from(&frame[at..at + N]).unwrap().into()
}

fn in_datagram_mode(frame: &[u8], flags: &[usize]) -> Vec<u8> {
    let mut frame = frame.to_vec();
    for &at in flags {
        assert_eq!(std::mem::take(&mut frame[at]), 0x80);
    }
    if is_discovery(&frame) {
        // Clearing the flag takes 0x8000 from the sum, and so adds it to the checksum, which is the
        // sum's complement. The carry wraps around.
        let (sum, carry) = u16::from_be_bytes([frame[46], frame[47]]).overflowing_add(0x8000);
        frame[46..48].copy_from_slice(&(sum + u16::from(carry)).to_be_bytes());
    }
    frame
}

fn host(link: LinkAddress, address: IpAddr, now: Instant) -> Neighbours<(), u16> {
    let mut host = Neighbours::new(link);
    host.add_address(now, address);
    host.poll_transmit().expect("an announcement");
    host
}

fn replay(request: &Datagram, answer: &[u8], ends: [IpAddr; 2], answers_flags: &[usize]) {
    let ([source, target], link) = (ends, answers_flags[0]);
    let (requester, owner) = (link_at(&request.payload, link), link_at(answer, link));
    let now = Instant::now();

    let mut us = host(owner, target, now);
    us.receive(now, &request.payload, request.source_lid, Qpn(request.source_qpn));
    let back = To::Sender(request.source_lid, Qpn(request.source_qpn));
    assert_eq!(us.poll_transmit(), Some((back, in_datagram_mode(answer, answers_flags))));
    assert_eq!(us.resolve(now, target, source, now, ()), Poll::Ready(requester));

    let mut us = host(requester, source, now);
    assert!(us.resolve(now, source, target, now + Duration::from_secs(1), ()).is_pending());
    let Some((To::Group(group), ours)) = us.poll_transmit() else { panic!("no request") };
    assert_eq!(ours, in_datagram_mode(&request.payload, &[link]));
    let [_, mgid] = request.gids.unwrap();
    match group {
        IpAddr::V4(group) => assert_eq!(group.octets(), mgid[12..]),
        IpAddr::V6(group) => assert_eq!(group.octets()[6..], mgid[6..]),
    }
    us.receive(now, answer, 0, owner.qpn);
    assert_eq!(us.poll_answer(), Some(((), Some(owner))));
}

#[test]
#[ignore = "needs the public captures in IBCM_CAPTURES"]
fn arp_is_the_hardwares() {
    let arp: Vec<_> = ipoib_datagrams().into_iter().filter(|one| is_arp(&one.payload)).collect();
    let [request, reply] = &arp[..] else { panic!("{} ARP frames", arp.len()) };
    assert_eq!(reply.destination_lid, request.source_lid);
    assert_eq!(reply.destination_qpn, request.source_qpn);
    let ends = [32, 56].map(|at| ip_at::<4>(&request.payload, at));
    replay(request, &reply.payload, ends, &[ARP_SENDER, ARP_TARGET]);
}

#[test]
#[ignore = "needs the public captures in IBCM_CAPTURES"]
fn neighbour_discovery_is_the_hardwares() {
    let request = ipoib_datagrams().into_iter().find(|one| is_discovery(&one.payload)).unwrap();
    let answer = connected_frames().into_iter().find(|frame| is_discovery(frame)).unwrap();
    let ends = [12, 52].map(|at| ip_at::<16>(&request.payload, at));
    replay(&request, &answer, ends, &[ND_LINK]);
}

#[test]
#[ignore = "needs the public captures in IBCM_CAPTURES"]
fn a_bystander_finds_no_frame_malformed_and_answers_none() {
    let mut frames = connected_frames();
    frames.extend(ipoib_datagrams().into_iter().map(|datagram| datagram.payload));
    let replayed = frames.iter().filter(|frame| is_arp(frame) || is_discovery(frame)).count();
    assert_eq!((frames.len(), replayed), (17, 4));
    let now = Instant::now();
    let link = LinkAddress { qpn: Qpn(2), gid: "fe80::1".parse().unwrap() };
    let mut us = host(link, "192.0.2.1".parse().unwrap(), now);
    frames.iter().for_each(|frame| us.receive(now, frame, 0, Qpn(3)));
    assert_eq!((us.dropped(), us.poll_transmit()), (0, None));
}
