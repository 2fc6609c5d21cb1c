//! The protocol's bytes stay as released, and no packet causes a panic.

use std::fmt::Debug;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use crate::fixtures::{arrival, binding, link, proposal, via};
use ibcm_broker::protocol::*;
use ibcm_broker::router::{Availability, Record, Router};
use ibcm_broker::{Held, Presence, Slot};
use ibcm_cm_core::id::{Address, Binding, FoundPaths, IbAddress, PathQuery};
use ibcm_cm_core::{CommIds, CountingChoices, Endpoint, Origin, PortId, State, Transmit};
use ibcm_host::{DatagramParams, JoinRequest, Losses, Reach};
use ibcm_mad::cm::{CmMad, PortSpace, RejectReason};
use ibcm_mad::port::{GidKind, LinkLayer};
use ibcm_mad::{CommId, Gid, Guid, Lid, Mtu, Pkey, Qpn, ServiceId};
use ibcm_mcast::Group;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Builds a type that has no public constructor. The table's text shows where each field went.
fn of<T: DeserializeOwned>(fields: impl Serialize) -> T {
    decode(&encode(&fields)).unwrap_or_else(|| panic!("{}", std::any::type_name::<T>()))
}

fn request() -> CmMad {
    let choices = CountingChoices { comm_id: 1 << 22 | 7, psn: 8, transaction_id: 9 };
    let mut cm = Endpoint::new(Box::new(choices));
    cm.connect(Instant::now(), link(1, 2), &proposal());
    cm.poll_transmit().unwrap().mad
}

/// One sample of each variant of the protocol's messages.
fn samples() -> (Vec<FromClient>, Vec<Reply>, Vec<FromBroker>) {
    let ip = Address::from(SocketAddr::from(([192, 0, 2, 9], 21)));
    let (gid, pkey, port, key) = (Gid([22; 16]), Pkey(23), PortId(24), of(25u64));
    let ib = Address::from(IbAddress::new(Gid([26; 16]), 27));
    let (space, time, mtu) = (PortSpace::Udp, Duration::new(28, 29), Mtu::Bytes2048);
    let mut link = link(1, 2);
    (link.path.source_lid, link.path.destination_lid, link.path.flow_label) =
        (Lid(30), Lid(31), 32);
    (link.path.traffic_class, link.path.service_level, link.path.rate) = (33, 4, 5);
    (link.data.lid, link.data.path_bits, link.data.rate) = (Lid(34), 6, 7);
    link.data.global = Some(of((gid, 60u8, 61u8, 62u8, 63u32)));
    let bound = Binding { port: Some(port), sharing: of((true, false)), ..binding() };
    let terms = DatagramParams { port: 35, pkey, pkey_index: 36, qkey: 37, mtu };
    let join = JoinRequest { group: ib, port, local: ip, space, terms, send_only: true };
    let group = Group { gid, lid: Lid(38), qkey: 39, mtu, address: link.data };
    let slot_token = SlotToken { slot: Slot(40), token: 41 };
    let theirs = Some((Origin::Subnet(port, Lid(42)), Guid(43), CommId(44)));
    let names = CommIds { ours: Some(CommId(45)), theirs };
    let entry = (46u8, gid, GidKind::RoceV2, Some("eth0"));
    let resolution = || of((link.port, ip, entry, Gid([47; 16]), pkey, 48u8, "route"));
    let service_id = ServiceId(49);
    let query = PathQuery {
        resolution: resolution(),
        service_id,
        source_port: 50,
        type_of_service: 51,
        all: true,
    };
    let error = || WireError { kind: "kind".into(), cause: "cause".into() };
    let about = || of((52u32, true, vec![(port, "rxe0")]));
    let row = |held: Held| {
        FromBroker::Row(of(((53u32, 54u32, "app", Presence::Absent), Some("rxe0"), time, held)))
    };
    let status = (1u8, LinkLayer::Ethernet, Guid(64), mtu, Lid(65), 66u8, Lid(67), 68u8);
    let calls = [
        Call::Bind(ip, space, bound.sharing),
        Call::EffectivePeer(ib),
        Call::Listen(bound),
        Call::Link(of((link.path, Some(link.path.reversed()), None::<u8>))),
        Call::LookUp("host".into()),
        Call::Losses,
        Call::DatagramParams(port, ip, Some(pkey), space),
        Call::FirstAddress(ip),
        Call::GidIndex(port, gid),
        Call::Join(key, join, time),
        Call::Survey(port),
    ];
    let mut from_client = vec![
        FromClient::Status,
        FromClient::Enter("app".into(), vec![port], Some(slot_token)),
        FromClient::StillBound(bound, true),
        FromClient::StillJoined(key, join),
        FromClient::Restored,
        FromClient::Release(bound),
        FromClient::Ask(key, Query::Resolve(ip, ib, Some(pkey)), time),
        FromClient::Ask(key, Query::Path(query), time),
        FromClient::InvalidatePath(link),
        FromClient::Send(via(2), request().encode()),
        FromClient::Forget(names),
        FromClient::Leave(key, ib),
    ];
    from_client.extend(calls.map(|call| FromClient::Call(55, call)));
    from_client.push(FromClient::Ports(vec![port]));
    from_client.push(FromClient::Lease(ip.wildcard(), space));
    let ips = vec![ip.ip().unwrap()];
    let replies = vec![
        Reply::Failed(error()),
        Reply::Nothing,
        Reply::Binding(bound),
        Reply::Address(ib),
        Reply::Link(link),
        Reply::Host(gid, ips.clone()),
        Reply::Losses(Losses { unsent: 56, malformed_frames: 57, wrong_keys: 58 }),
        Reply::DatagramParams(terms),
        Reply::GidIndex(59),
        Reply::Group(group),
        Reply::Port(of(("rxe0", Some(status), vec![entry], ips, vec![pkey], Some(error())))),
    ];
    let records = [of((link.path, service_id, true, 69u16, 70u8, 71u8, [0u8, 1, 2]))].into();
    let from_broker = vec![
        FromBroker::About(about()),
        FromBroker::OtherNamespace(about()),
        FromBroker::Dismissed("why".into()),
        FromBroker::Welcome(slot_token),
        row(of((0u8, ip, service_id))),
        row(of((1u8, ip, ib, State::Established, [Some(Qpn(72)), None], [None, names.ours], 73u8))),
        row(of((2u8, ip, ib, Some(gid), true))),
        FromBroker::End,
        FromBroker::Mad(via(2), vec![74, 75], Ok(arrival(2, 1))),
        FromBroker::Mad(via(2), vec![76], Err(RejectReason::Consumer)),
        FromBroker::Resolved(key, Ok(resolution())),
        FromBroker::Path(key, Ok(FoundPaths { link, records })),
        FromBroker::Group(key, ib, Ok(group)),
        FromBroker::Stale(CommId(77)),
        FromBroker::Recorded(names),
        FromBroker::WelcomeWithLeases(slot_token),
        FromBroker::Leased(ip.wildcard(), space, vec![78, 79]),
        FromBroker::LastMad(via(2), vec![80]),
        FromBroker::DefaultTos(81),
        FromBroker::Reach(
            (82..)
                .map(ibcm_cm_core::PortId)
                .zip([
                    Reach::OwnsClass,
                    Reach::StandardVersionOnly,
                    Reach::BesideKernel,
                    Reach::OwnVersionOnly("why".into()),
                ])
                .collect(),
        ),
    ];
    (from_client, replies, from_broker)
}

fn record() -> Record {
    let peer = Some((via(2).origin(), CommId(3), Guid(4), Qpn(5)));
    let names = (Slot(6), true, false, State::ReplySent, Some((CommId(7), Qpn(8))), peer, via(2));
    let addresses = [binding().address, IbAddress::new(Gid([9; 16]), 10).into()];
    let timeout = proposal().cm_timeout;
    of((names, Guid(11), 12u64, timeout, 13u8, addresses, Duration::new(14, 15), 16u32, 17u32))
}

fn line<T: Serialize + DeserializeOwned + Debug + PartialEq>(value: &T) -> String {
    let packet = encode(value);
    assert_eq!(decode(&packet).as_ref(), Some(value));
    let hex: String = packet.iter().map(|byte| format!("{byte:02x}")).collect();
    format!("{hex} {value:?}")
}

#[test]
fn every_variant_round_trips_as_its_released_bytes() {
    let (from_client, replies, from_broker) = samples();
    let lines = from_client.iter().map(line).chain(replies.iter().map(line));
    let lines: Vec<_> =
        lines.chain(from_broker.iter().map(line)).chain([line(&record())]).collect();
    lines.iter().for_each(|line| println!("= {line}"));
    assert_eq!(lines, include_str!("../fixtures/golden.txt").lines().collect::<Vec<_>>());
    assert_eq!(preamble(), b"ibcm\0\x01");
}

#[test]
fn each_kind_of_client_message_fits_a_packet() {
    assert!(samples().0.iter().all(|message| encode(message).len() <= MAX_CLIENT_PACKET));
}

/// Reads a packet as every type, and gives the router what it can take.
fn feed(router: &mut Router, packet: &[u8]) {
    let _ = (version_in(packet), decode::<Reply>(packet), decode::<FromBroker>(packet));
    let _ = decode::<Record>(packet);
    let Some(message) = decode::<FromClient>(packet) else { return };
    assert_eq!(decode(&encode(&message)).as_ref(), Some(&message));
    match message {
        FromClient::Send(via, bytes) => {
            if let Ok(mad) = CmMad::parse(&bytes) {
                let _ = router.outgoing(Duration::ZERO, Slot(1), Transmit { via, mad }, None);
            }
            let mad = CmMad::parse(&bytes).ok();
            router.incoming(
                Duration::ZERO,
                via,
                (bytes, mad.as_ref()),
                Ok(arrival(2, 1)),
                &|_, _| Availability::Ready,
            );
        }
        FromClient::Forget(names) => router.forget(Slot(1), names),
        FromClient::StillBound(binding, _) => router.listen(Slot(1), binding),
        FromClient::Release(binding) => router.stop_listening(Slot(1), &binding),
        _ => {}
    }
}

fn mutated() -> impl Strategy<Value = Vec<u8>> {
    let (from_client, replies, from_broker) = samples();
    let packets = from_client.iter().map(encode).chain(replies.iter().map(encode));
    let packets: Vec<_> = packets.chain(from_broker.iter().map(encode)).collect();
    let sends = (0x10..=0x1a).map(|attribute| {
        let mut bytes = request().encode();
        bytes[17] = attribute;
        encode(&FromClient::Send(via(2), bytes))
    });
    let valid = prop_oneof![select(packets), select(sends.collect::<Vec<_>>())];
    (valid, vec(any::<(u16, u8)>(), 0..4)).prop_map(|(mut packet, changes)| {
        let length = packet.len();
        changes.into_iter().for_each(|(at, byte)| packet[usize::from(at) % length] = byte);
        packet
    })
}

proptest! {
    #[test]
    fn no_bytes_cause_a_panic(packet in vec(any::<u8>(), 0..MAX_CLIENT_PACKET)) {
        feed(&mut Router::default(), &packet);
    }

    #[test]
    fn mutated_packets_cause_no_panic_and_leave_nothing(packets in vec(mutated(), 1..40)) {
        let mut router = Router::default();
        router.listen(Slot(1), binding());
        packets.iter().for_each(|packet| feed(&mut router, packet));
        router.clean_up(Duration::ZERO, Slot(1));
        while let Some(due) = router.next_deadline() {
            router.handle_timer(due);
        }
        prop_assert!(router.holds_no_record());
    }
}

#[test]
fn a_link_local_address_keeps_its_interface() {
    let address: std::net::SocketAddr = "[fe80::1%3]:7".parse().unwrap();
    let mut arrivals = samples().2.into_iter().filter_map(|message| match message {
        FromBroker::Mad(_, _, arrival) => arrival.ok(),
        _ => None,
    });
    let arrival = ibcm_cm_core::id::Arrival { ip: Some([address; 2]), ..arrivals.next().unwrap() };
    let value = (ibcm_cm_core::id::Address::from(address), arrival);
    assert_eq!(decode(&encode(&value)), Some(value));
}
