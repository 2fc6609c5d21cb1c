//! Reading a datagram's sender from its completion and its GRH or IP header.

use std::net::IpAddr;

use ibcm_mad::{AddressVector, Gid, GlobalRoute, Lid, Qpn};

use super::datagrams::{DatagramFixture, datagram_fixture};
use super::*;
use crate::backend::{WorkCompletion, completion_flag, wc_opcode};

/// From 192.168.0.1 to 192.168.0.199, with type of service 0x23.
const IPV4: [u8; 20] =
    [0x45, 0x23, 0, 0x73, 0, 0, 0x40, 0, 0x40, 17, 0xb8, 0x3e, 192, 168, 0, 1, 192, 168, 0, 199];
const INFINIBAND: u8 = 0x1b;

fn gid(text: &str) -> Gid {
    text.parse::<IpAddr>().unwrap().into()
}

fn grh(next: u8, source: &str, destination: &str) -> Vec<u8> {
    [&[0x62, 0x31, 0x23, 0x45, 0, 0, next, 1][..], &gid(source).0, &gid(destination).0].concat()
}

fn receive(is_ethernet: bool, room: &[u8], flags: u32) -> Sender {
    let DatagramFixture { mock, pool, mut completions, mut queue_pair } =
        datagram_fixture(is_ethernet);
    queue_pair.post_recv(pool.take().unwrap(), 0).unwrap();
    let work = WorkCompletion {
        opcode: wc_opcode::RECEIVE,
        flags,
        source_qpn: 9,
        source_lid: 4,
        service_level: 2,
        path_bits: 1,
        ..Default::default()
    };
    let bytes = [room, b"hello"].concat();
    mock.state().deliver(&bytes, work);
    let mut done = completions.poll().next().unwrap();
    assert_eq!((done.length, &*done.take_buffer().unwrap()), (HEADER_ROOM + 5, &*bytes));
    done.sender().unwrap()
}

fn with_header(is_ethernet: bool, room: &[u8]) -> Sender {
    receive(is_ethernet, room, completion_flag::GLOBAL_HEADER)
}

#[test]
fn without_a_grh_stale_bytes_are_ignored() {
    let sender = receive(false, &grh(17, "fe80::1", "fe80::2"), 0);
    assert_eq!((sender.qpn, sender.global), (Qpn(9), None));
    let back = AddressVector { lid: Lid(4), service_level: 2, path_bits: 1, rate: 0, global: None };
    assert_eq!(sender.way_back(0), back);
}

#[test]
fn the_way_back_from_a_multicast_leads_to_its_sender() {
    let sender = with_header(false, &grh(INFINIBAND, "fe80::1", "ff12:401b:ffff::1"));
    assert_eq!(sender.global.unwrap().destination, gid("ff12:401b:ffff::1"));
    let route = GlobalRoute {
        gid: gid("fe80::1"),
        gid_index: 3,
        hop_limit: 255,
        traffic_class: 0x23,
        flow_label: 0x12345,
    };
    let back = sender.way_back(3);
    assert_eq!((back.lid, back.path_bits, back.global), (Lid(4), 0, Some(route)));
}

#[test]
fn an_ipv4_header_is_found_whatever_lies_before_it() {
    for stale in 0..=u8::MAX {
        let sender = with_header(false, &[[stale; 20], IPV4].concat());
        let (source, destination) = (gid("192.168.0.1"), gid("192.168.0.199"));
        let route = SenderRoute { source, destination, traffic_class: 0x23, flow_label: 0 };
        assert_eq!((sender.lid, sender.global), (Lid(0), Some(route)));
        assert_eq!(sender.way_back(0).global.unwrap().traffic_class, 0x20);
    }
}

#[test]
fn a_gid_that_starts_like_ipv4_is_still_a_gid() {
    let source = "fd00::4500:1";
    let sender = with_header(true, &grh(17, source, "fd00:0:11::2"));
    assert_eq!(sender.global.unwrap().source, gid(source));
}

#[test]
fn roce_has_no_lid() {
    for (is_ethernet, next, lid) in [(true, INFINIBAND, 0), (false, 17, 0), (false, INFINIBAND, 4)]
    {
        assert_eq!(with_header(is_ethernet, &grh(next, "fe80::1", "fe80::2")).lid, Lid(lid));
    }
}

#[test]
fn a_connected_receive_has_no_sender() {
    let Fixture { mock, pool, mut completions, mut queue_pair, .. } = fixture(1);
    queue_pair.post_recv(pool.take().unwrap(), 0).unwrap();
    mock.state().deliver(b"hello", WorkCompletion::default());
    assert_eq!(completions.poll().next().unwrap().sender(), None);
}
