//! Soft devices over real loopback sockets.

mod common;

use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::os::fd::AsFd;

use common::datagrams::PAYLOAD;
use common::{End, is_readable, vector};
use ibcm_datapath::backend::{Backend, DatagramTarget, completion_flag, opcode, status, wc_opcode};
use ibcm_mad::port::{Envelope, GidKind, MadAddress, MadPort, PortState, PortTables};
use ibcm_mad::{Mtu, Qpn};
use ibcm_softroce::{Config, OpenError, SoftDevice};
use ibcm_test_kit::allocator::{Counting, allocations};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const LENGTH: usize = 1_000_003;

/// A configuration that avoids UDP port 4791, which an rxe device on this host would hold.
fn config() -> Config {
    Config::loopback().udp_port(14791)
}

fn pattern() -> Vec<u8> {
    (0..LENGTH).map(|index| (index % 251) as u8).collect()
}

/// An end that has the pattern, connected to one that has zeros.
fn connected(config: Config, mtu: Mtu) -> (End, End) {
    let (full, empty) = (End::new(config.clone(), pattern()), End::new(config, vec![0; LENGTH]));
    full.connect(vector(empty.device.address(), 0, 64), empty.qpn, mtu);
    empty.connect(vector(full.device.address(), 0, 64), full.qpn, mtu);
    (full, empty)
}

fn mad_to(device: &SoftDevice, traffic_class: u8) -> Envelope {
    let vector = vector(device.address(), traffic_class, 64);
    let peer = MadAddress { vector, qpn: Qpn::GENERAL_SERVICES, pkey_index: 0 };
    Envelope { peer, bytes: (0..=255).collect() }
}

fn next_mad(device: &SoftDevice) -> Envelope {
    assert!(is_readable(device.as_fd(), 60));
    device.receive().unwrap().unwrap()
}

#[test]
fn data_arrives_through_loss_and_a_small_buffer() {
    for mtu in [Mtu::Bytes1024, Mtu::Bytes4096] {
        for operation in [opcode::SEND, opcode::WRITE, opcode::READ] {
            let (full, empty) = connected(config().loss(0.02, 7).receive_buffer(212_992), mtu);
            let (actor, other) =
                if operation == opcode::READ { (&empty, &full) } else { (&full, &empty) };
            empty.post_receive(LENGTH);
            actor.post(operation, LENGTH, other.target);
            assert_eq!(actor.wait().status, status::SUCCESS);
            assert!(empty.contents() == pattern(), "opcode {operation} at MTU {mtu}");
            assert!(full.device.counters().dropped_on_purpose > 0);
            assert!(actor.device.counters().resends > 0);
        }
    }
}

#[test]
fn posting_and_polling_allocate_nothing() {
    let (full, empty) = connected(config(), Mtu::Bytes4096);
    let allocations_in = |rounds| {
        let before = allocations();
        for _ in 0..rounds {
            empty.post_receive(LENGTH);
            for operation in [opcode::SEND, opcode::WRITE, opcode::READ] {
                full.post(operation, 10_000, empty.target);
                assert_eq!(full.wait().status, status::SUCCESS);
            }
            assert_eq!(empty.wait().length, 10_000);
        }
        allocations() - before
    };
    allocations_in(10);
    assert_eq!(allocations_in(200), 0);
}

#[test]
fn the_last_message_of_a_conversation_is_acknowledged_though_its_receiver_has_left() {
    for next in [End::spin, End::sleep, End::wait] {
        let (client, server) = connected(config(), Mtu::Bytes4096);
        let tell = |from: &End, to: &End| {
            to.post_receive(64);
            from.post(opcode::SEND, 64, to.target);
        };
        tell(&client, &server);
        assert_eq!(next(&server).opcode, wc_opcode::RECEIVE);
        for (from, to) in [(&server, &client), (&client, &server)].repeat(500) {
            tell(from, to);
            assert_eq!([next(to).opcode, next(to).opcode], [wc_opcode::SEND, wc_opcode::RECEIVE]);
        }
        assert_eq!(client.wait().status, status::SUCCESS);
        client.post(opcode::WRITE, LENGTH, server.target);
        assert_eq!(client.wait().status, status::SUCCESS);
        assert!(server.contents() == pattern());
    }
}

/// A group that no other run uses.
fn group_of(device: &SoftDevice) -> IpAddr {
    let IpAddr::V4(address) = device.address() else { unreachable!() };
    Ipv4Addr::from(address.to_bits() & 0x00ff_ffff | 239 << 24).into()
}

#[test]
fn a_burst_of_datagrams_arrives_whole_and_allocates_nothing() {
    let limit = std::fs::read_to_string("/proc/sys/net/core/rmem_max").unwrap();
    // The burst is as many datagrams as the receive buffer is sure to hold.
    let burst = (limit.trim().parse::<usize>().unwrap() / 1024).min(1000);
    let [ours, theirs] = [(); 2].map(|()| SoftDevice::open(config()).unwrap());
    let (sender, receiver) =
        (End::for_datagrams(&ours, 0, 7, 0), End::for_datagrams(&theirs, 0, 0, 0));
    let group = group_of(&ours);
    receiver.attach(group.into(), 0).unwrap();
    for (to, qpn) in [(theirs.address(), receiver.qpn), (group, Qpn::MULTICAST)] {
        let target = sender.toward(vector(to, 0x68, 9), qpn);
        let before = allocations();
        (0..burst).for_each(|_| receiver.post_receive(40 + PAYLOAD));
        (0..burst).for_each(|_| sender.send_to(target));
        for _ in 0..burst {
            let done = receiver.wait();
            assert_eq!((done.length as usize, done.source_qpn), (40 + PAYLOAD, sender.qpn.0));
            assert_eq!(done.flags, completion_flag::GLOBAL_HEADER);
        }
        assert_eq!(allocations(), before);
        let contents = receiver.contents();
        let (header, data) = etherparse::Ipv4Header::from_slice(&contents[20..]).unwrap();
        assert_eq!([header.source, header.destination].map(IpAddr::from), [ours.address(), to]);
        assert_eq!((contents[21], header.time_to_live, data), (0x68, 9, &[7; PAYLOAD][..]));
    }
    receiver.detach(group.into(), 0);
}

#[test]
fn each_attached_queue_pair_gets_one_copy_until_it_is_detached() {
    let [ours, theirs] = [(); 2].map(|()| SoftDevice::open(config()).unwrap());
    let ends = [&ours, &ours, &theirs].map(|device| End::for_datagrams(device, 0, 0, 8));
    let group = group_of(&ours);
    assert!(ends[0].attach(ours.address().into(), 0).is_err());
    ends.iter().for_each(|end| end.attach(group.into(), 0).unwrap());
    let target = ends[0].toward(vector(group, 0, 1), Qpn::MULTICAST);
    ends[0].send_to(DatagramTarget { qkey: 1, ..target });
    for gone in 0..ends.len() {
        ends[0].send_to(target);
        ends[gone..].iter().for_each(|end| assert_eq!(end.wait().source_qpn, ends[0].qpn.0));
        assert!(ends.iter().all(End::is_idle));
        ends[gone].detach(group.into(), 0);
    }
    assert_eq!([ours.wrong_keys(), theirs.wrong_keys()], [Some(2), Some(1)]);
}

#[test]
fn a_mad_can_be_answered_at_the_address_it_came_from() {
    let [ours, theirs] = [(); 2].map(|()| SoftDevice::open(config().loss(1.0, 0)).unwrap());
    ours.send(&mad_to(&theirs, 0x68)).unwrap();
    let request = next_mad(&theirs);
    assert_eq!(request, mad_to(&ours, 0x68));
    assert!(!is_readable(theirs.as_fd(), 0));
    theirs.send(&request).unwrap();
    assert_eq!(next_mad(&ours), mad_to(&theirs, 0x68));
}

#[test]
fn mads_arrive_beside_a_transfer() {
    let (full, empty) = connected(config().receive_buffer(212_992), Mtu::Bytes4096);
    for _ in 0..8 {
        full.post(opcode::WRITE, LENGTH, empty.target);
        full.device.send(&mad_to(&empty.device, 0)).unwrap();
        assert_eq!(next_mad(&empty.device), mad_to(&full.device, 0));
    }
    (0..8).for_each(|_| assert_eq!(full.wait().status, status::SUCCESS));
}

#[test]
fn garbage_is_dropped_and_counted() {
    let device = SoftDevice::open(config()).unwrap();
    let outsider = UdpSocket::bind((device.address(), 0)).unwrap();
    for length in [0, 15, 5000, 16] {
        outsider.send_to(&vec![0; length], (device.address(), 14791)).unwrap();
    }
    device.send(&mad_to(&device, 0)).unwrap();
    next_mad(&device);
    while device.counters().packets_received < 5 {
        std::thread::yield_now();
    }
    let counters = device.counters();
    // For one source port in 65,536, the wrong ICRC is right for some IPv4 identification. The
    // packet is then dropped for its key instead.
    let well_formed = counters.dropped_icrc + counters.dropped_wrong_key;
    assert_eq!((counters.dropped_malformed, well_formed), (3, 1));
}

#[test]
fn the_port_is_described_and_freed() {
    let first = SoftDevice::open(config().mtu(Mtu::Bytes1024)).unwrap();
    let (address, status, gid) =
        (first.address(), first.status().unwrap(), first.gid(0).unwrap().unwrap());
    assert_eq!(first.name(), format!("soft:{address}"));
    assert_eq!((status.state, status.mtu), (PortState::Active, Mtu::Bytes1024));
    assert_eq!((gid.gid.to_ip(), gid.kind), (address, GidKind::RoceV2));
    assert_eq!((gid.interface.as_deref(), first.gid(1).unwrap()), (Some("lo"), None));

    let again = || SoftDevice::open(Config::new(address).udp_port(14791));
    assert!(matches!(again(), Err(OpenError::PortInUse(_))));
    drop(first);
    assert_eq!(again().unwrap().status().unwrap().node_guid, status.node_guid);
}

#[test]
fn unusable_settings_are_refused() {
    let open = |text: &str| SoftDevice::open(Config::new(text.parse::<IpAddr>().unwrap()));
    for address in ["0.0.0.0", "::", "224.0.0.1", "ff02::1", "255.255.255.255", "127.255.255.255"] {
        assert!(matches!(open(address), Err(OpenError::NotUnicast(_))), "{address}");
    }
    assert!(matches!(open("203.0.113.77"), Err(OpenError::NotLocal(_))));
    for config in [config().udp_port(0), config().loss(f64::NAN, 0), config().mtu(Mtu::from(9))] {
        assert!(matches!(SoftDevice::open(config), Err(OpenError::InvalidConfig(_))));
    }
}
