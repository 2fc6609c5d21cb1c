//! Tests of UD queue pairs. Each test carries the packets from one transport to the other itself.

use std::net::IpAddr;
use std::time::Instant;

use etherparse::Ipv4Header;
use ibcm_datapath::backend::*;
use ibcm_mad::*;

use super::network::{DOMAIN, Host, Network, request};
use super::recordings::recorded;
use crate::icrc;
use crate::packet::{Header, Operation};
use crate::transport::{Addressing, IpHeader, LidMap, Route, Wire};

const QKEY: u32 = 0x0123_4567;

type Packet = (Route, Vec<u8>);

impl Wire for Vec<Packet> {
    fn send(&mut self, route: &Route, packet: &mut [u8]) {
        self.push((*route, packet.to_vec()));
    }
}

fn toward(address: IpAddr) -> AddressVector {
    let global = GlobalRoute { gid: address.into(), hop_limit: 9, ..Default::default() };
    AddressVector { global: Some(global), ..Default::default() }
}

impl Host {
    fn datagram_pair(&mut self) -> Qpn {
        self.transport.datagrams.mtu = 4096;
        let qpn = self.create_as(true);
        for state in [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend] {
            self.change(qpn, QpAttributes::for_datagrams(state, 1, 0, QKEY));
        }
        qpn
    }

    fn change(&mut self, qpn: Qpn, change: QpAttributes) {
        self.transport.modify(qpn, &change, Instant::now(), &mut vec![]).unwrap();
    }

    fn target(&mut self, vector: AddressVector, qpn: Qpn) -> DatagramTarget {
        let address = self.transport.create_address(DOMAIN, &vector).unwrap();
        DatagramTarget { address, qpn: qpn.0, qkey: QKEY }
    }

    /// Posts a send and returns the packets that it sent, or `None` if the post was refused.
    fn emit(
        &mut self,
        qpn: Qpn,
        datagram: DatagramTarget,
        request: SendRequest,
    ) -> Option<Vec<Packet>> {
        let (request, mut wire) = (SendRequest { target: Target { datagram }, ..request }, vec![]);
        // SAFETY: the list is alive, and inline data is in the host's memory.
        unsafe { self.transport.send_datagrams(qpn, &[request], &mut wire) }.ok().map(|()| wire)
    }

    fn send(&mut self, qpn: Qpn, target: DatagramTarget, length: usize) -> Packet {
        self.emit(qpn, target, request(opcode::SEND, &[self.at(0..length)])).unwrap().remove(0)
    }

    fn take(&mut self, from: IpAddr, (route, packet): &Packet) {
        let Route { address: to, traffic_class, hop_limit } = *route;
        let (header, data) = Header::parse(packet).unwrap();
        let ip = IpHeader { from, to, traffic_class, hop_limit, length: packet.len() };
        self.transport.receive_datagram(&ip, &header, data);
    }
}

/// Two hosts with a queue pair each, and the target by which the first reaches the second.
fn pair() -> ((Host, Qpn), (Host, Qpn), DatagramTarget) {
    let Network { mut client, mut server, .. } = Network::new(0.0, 0);
    let (ours, theirs) = (client.datagram_pair(), server.datagram_pair());
    let target = client.target(toward(server.address), theirs);
    ((client, ours), (server, theirs), target)
}

#[test]
fn inline_and_immediate_data_arrive_behind_the_header_room() {
    let ((mut client, ours), (mut server, theirs), target) = pair();
    for inline in [0, send_flag::INLINE] {
        server.receive(theirs, &[server.at(0..30), server.at(30..141)]);
        let list = [client.at(0..50), client.at(50..101)];
        let plain = request(opcode::SEND_WITH_IMMEDIATE, &list);
        let own_key = DatagramTarget { qkey: 1 << 31, ..target };
        let sent = client.emit(ours, own_key, SendRequest { flags: plain.flags | inline, ..plain });
        assert_eq!(client.statuses(), [status::SUCCESS]);
        server.take(client.address, &sent.unwrap()[0]);
        let done = server.completed()[0];
        assert_eq!(
            (done.length, done.source_qpn, done.immediate_or_key),
            (141, ours.0, 0x0102_0304)
        );
        assert_eq!(done.flags, completion_flag::GLOBAL_HEADER | completion_flag::IMMEDIATE);
        assert_eq!(server.memory()[40..141], client.memory()[..101]);
    }
}

#[test]
fn bad_sends_are_refused_and_a_bad_key_flushes() {
    let ((mut client, ours), _, target) = pair();
    let [long, short] = [4097, 601].map(|length| [client.at(0..length)]);
    for (target, request) in [
        (target, request(opcode::SEND, &long)),
        (target, request(opcode::WRITE, &short)),
        (target, SendRequest { flags: send_flag::INLINE, ..request(opcode::SEND, &short) }),
        (DatagramTarget { address: Handle(0), ..target }, request(opcode::SEND, &short)),
    ] {
        assert_eq!(client.emit(ours, target, request), None);
    }
    client.receive(ours, &short);
    let stolen = [Segment { local_key: !client.key, ..short[0] }];
    for list in [stolen, short] {
        assert_eq!(client.emit(ours, target, request(opcode::SEND, &list)), Some(vec![]));
    }
    assert_eq!(client.statuses(), [status::LOCAL_PROTECTION, status::FLUSHED, status::FLUSHED]);
}

#[test]
fn unwelcome_datagrams_are_counted_and_use_no_receive() {
    let ((mut client, ours), (mut server, theirs), target) = pair();
    let mut packets = vec![client.send(ours, target, 60)];
    server.take(client.address, &packets[0]);
    server.receive(theirs, &[server.at(0..100)]);
    packets[0].1[3] = 7;
    packets.push(client.send(ours, DatagramTarget { qkey: 1, ..target }, 60));
    packets.push(client.send(ours, DatagramTarget { qpn: Qpn::MULTICAST.0, ..target }, 60));
    packets.push(client.send(ours, target, 61));
    packets.iter().for_each(|packet| server.take(client.address, packet));
    let counters = server.transport.counters;
    assert_eq!((counters.dropped_no_receive, counters.dropped_wrong_key), (1, 2));
    assert_eq!((counters.dropped_no_queue_pair, counters.dropped_too_long), (1, 1));
    assert!(server.is_untouched());
    server.change(theirs, QpAttributes::for_state(QpState::Error));
    assert_eq!(server.statuses(), [status::FLUSHED]);
}

#[test]
fn a_shared_queue_serves_datagrams() {
    let ((mut client, ours), (mut server, _), target) = pair();
    let queue = server.transport.create_shared(DOMAIN, 1, 1);
    server.shared_queue = Some(queue);
    let (theirs, segments) = (server.datagram_pair(), &server.at(0..100));
    let receive = ReceiveRequest { id: 7, next: std::ptr::null(), segments, segment_count: 1 };
    // SAFETY: the segment is alive.
    unsafe { server.transport.post_shared(queue, &[receive]) }.unwrap();
    server.take(client.address, &client.send(ours, DatagramTarget { qpn: theirs.0, ..target }, 9));
    let done = server.completed()[0];
    assert_eq!((done.id, done.qpn, done.length), (7, theirs.0, 49));
    server.transport.destroy(theirs, Instant::now(), &mut vec![]).unwrap();
    server.transport.destroy_shared(queue).unwrap();
}

#[test]
fn a_full_infiniband_datagram_keeps_its_path_bits_and_grh() {
    let ((mut client, ours), (mut server, theirs), _) = pair();
    let map = LidMap { network: 1, mask_bits: 2 };
    for (host, lid) in [(&mut client, 4), (&mut server, 8)] {
        let (lid, gid) = (Some(Lid(lid)), host.address.into());
        host.transport.port.addressing = Addressing::ByLid { map, lid, gid };
    }
    let vector = AddressVector { lid: Lid(10), path_bits: 1, ..toward(server.address) };
    let target = client.target(vector, theirs);
    server.receive(theirs, &[server.at(0..4136)]);
    let sent =
        client.emit(ours, target, request(opcode::SEND_WITH_IMMEDIATE, &[client.at(0..4096)]));
    server.take(client.address, &sent.unwrap()[0]);
    let done = server.completed()[0];
    assert_eq!((done.length, done.source_lid, done.path_bits), (4136, 5, 2));
    assert_eq!(server.memory()[..8], [0x60, 0, 0, 0, 0x10, 28, 0x1b, 9]);
    assert_eq!(server.memory()[40..4136], client.memory()[..4096]);
}

#[test]
fn the_datagrams_of_udaddy_and_mckey_are_received_and_sent_alike() {
    let mut to_groups = vec![];
    for packet in recorded() {
        let (header, data) = Header::parse(&packet.datagram).unwrap();
        if header.opcode.operation != Operation::Datagram || header.destination == Qpn(1) {
            continue;
        }
        let ((mut host, qpn), ..) = pair();
        let (to, mut ours) = (packet.to.ip(), packet.datagram.clone());
        if to.is_multicast() {
            host.transport.datagrams.attach(qpn, (to.into(), Lid(0))).unwrap();
        } else {
            ours[4..8].copy_from_slice(&qpn.0.to_be_bytes());
        }
        to_groups.push(to.is_multicast());
        host.receive(qpn, &[host.at(0..1000)]);
        host.take(
            packet.from.ip(),
            &(Route { address: to, traffic_class: 0, hop_limit: 64 }, ours),
        );
        let done = host.completed()[0];
        assert_eq!((done.source_qpn, done.source_lid), (header.source.0, 0));
        assert_eq!(host.memory()[40..done.length as usize], *data);
        let mut expected = Ipv4Header::from_slice(&packet.ip_packet).unwrap().0;
        expected.identification = 0;
        expected.header_checksum = expected.calc_header_checksum();
        assert_eq!(host.memory()[20..40], *expected.to_bytes());

        let (target, list) =
            (host.target(toward(to), header.destination), [host.at(40..40 + data.len())]);
        let same = SendRequest {
            immediate_or_key: header.extra.to_be(),
            ..request(opcode::SEND_WITH_IMMEDIATE, &list)
        };
        let (route, mut sent) = host.emit(qpn, target, same).unwrap().remove(0);
        // The PSN and the source are each queue pair's own. rxe leaves MigReq clear.
        sent[8..12].copy_from_slice(&packet.datagram[8..12]);
        sent[16..20].copy_from_slice(&header.source.0.to_be_bytes());
        sent[1] &= !0x40;
        let end = packet.datagram.len() - icrc::SIZE;
        assert_eq!(
            (route.address, &sent[..sent.len() - icrc::SIZE]),
            (to, &packet.datagram[..end])
        );
    }
    assert!(to_groups.contains(&true) && to_groups.contains(&false));
}
