//! What the broker turns away, and how its other clients fare.

use std::sync::{Arc, Mutex};
use std::thread;

use ibcm::cm::Sharing;
use ibcm::mad::cm::{CmMad, IpHeader, Message, Request};
use ibcm::mad::port::{Direction, Envelope, TappedPort};
use ibcm::mad::{CommId, Guid};
use ibcm::{Address, ErrorKind, PortSpace, RejectReason, Stack};
use ibcm_broker::protocol::{Call, FromBroker, FromClient, preamble};
use ibcm_broker::{Error, PrivateBroker, Server, Slot};
use ibcm_cm_core::{PortId, Via};
use ibcm_tests::{connect, listen, options, soft};
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketType};

use crate::raw::Raw;
use crate::{broker, builder, client, metric, settings};

/// The request that an honest client of the broker sends to a closed port of `peer`.
fn honest_request(broker: &PrivateBroker, peer: &Stack) -> (Via, Request) {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let note = move |direction, mad: &Envelope| {
        log.lock().unwrap().extend((direction == Direction::Sent).then(|| mad.clone()));
    };
    let stack =
        builder(broker).wrap_ports(move |port| Arc::new(TappedPort::new(port, note.clone())));
    let refusal =
        stack.open().unwrap().connect_with((peer.addresses()[0], 9), &options()).unwrap_err();
    assert_eq!(refusal.rejection().unwrap().reason, RejectReason::InvalidServiceId);
    let first = seen.lock().unwrap().remove(0);
    let Message::Request(request) = CmMad::parse(&first.bytes).unwrap().message else { panic!() };
    (Via { port: PortId(0), peer: first.peer }, request)
}

fn id_in(slot: Slot, number: u32) -> CommId {
    CommId(u32::from(slot.0) << 22 | number)
}

#[test]
fn a_client_that_sends_garbage_too_much_or_anothers_ids_is_disconnected_and_others_go_on() {
    let (broker, peer) = (broker(), soft());
    let (ours, theirs) = connect(&client(&broker), &listen(&peer, &options()), &options());
    let (via, request) = honest_request(&broker, &peer);
    let foreign = |raw: &Raw| {
        let sender = CommId(1);
        raw.send_mad(via, Message::Request(Request { sender, ..request.clone() }));
    };
    type Violate<'a> = &'a dyn Fn(&Raw);
    let violations: [(Violate<'_>, &str); 6] = [
        (&|raw| raw.send(b"\xffGET / HTTP/1.1"), "not of the protocol"),
        (&|raw| raw.send(&[0; 100_000]), "100000 bytes at once"),
        (&foreign, "a comm ID that is not its own"),
        (&|raw| raw.say(&FromClient::Send(via, vec![1, 3, 2, 1])), "not the CM's"),
        (
            &|raw| raw.send_mad(Via { port: PortId(9), ..via }, Message::Request(request.clone())),
            "a port that is not",
        ),
        (&|raw| raw.say(&FromClient::Status), "out of turn"),
    ];
    for (violate, words) in violations {
        let (raw, _) = Raw::enter(&broker);
        violate(&raw);
        raw.is_dismissed_for(words);
    }
    assert_eq!(metric(&broker, "ibcm_clients_expelled_total"), 6);
    ours.send(b"still here").unwrap();
    assert_eq!(theirs.recv().unwrap().unwrap(), b"still here");
}

#[test]
fn a_request_must_tell_the_truth_about_its_source() {
    let (broker, peer) = (broker(), soft());
    let (via, honest) = honest_request(&broker, &peer);
    let (header, _) = IpHeader::parse(&honest.private_data).unwrap();
    let (raw, slot) = Raw::enter(&broker);
    let own = std::net::SocketAddr::new(header.source.ip(), 7000);
    raw.say(&FromClient::Call(
        1,
        Call::Bind(
            Address::from(own).wildcard().with_port(7000),
            PortSpace::Tcp,
            Sharing::default(),
        ),
    ));
    let from = |source| {
        let mut request = honest.clone();
        request.private_data[..IpHeader::SIZE]
            .copy_from_slice(&IpHeader { source, ..header }.encode());
        request
    };
    let mut other_gid = from(own);
    other_gid.primary.local_gid = other_gid.primary.remote_gid;
    let cases = [
        (from(own), RejectReason::InvalidServiceId),
        (from((own.ip(), 7001).into()), RejectReason::InvalidGid),
        (from((header.destination, 7000).into()), RejectReason::InvalidGid),
        (other_gid, RejectReason::InvalidGid),
        (Request { node_guid: Guid(1), ..from(own) }, RejectReason::InvalidGid),
    ];
    let mut after_honest = None;
    for (number, (request, expected)) in (1..).zip(cases) {
        raw.send_mad(via, Message::Request(Request { sender: id_in(slot, number), ..request }));
        let FromBroker::Mad(_, bytes, _) = raw.hear() else { panic!() };
        let Message::Reject(reject) = CmMad::parse(&bytes).unwrap().message else { panic!() };
        assert_eq!((reject.receiver, reject.reason), (id_in(slot, number), expected));
        after_honest.get_or_insert(peer.counters().mads.received);
    }
    assert_eq!(Some(peer.counters().mads.received), after_honest, "only the honest one has left");
}

#[test]
fn a_client_that_reads_nothing_and_one_that_floods_hold_up_no_third() {
    let (broker, peer) = (broker(), soft());
    let (via, request) = honest_request(&broker, &peer);
    let ((stalled, slot), (flooder, _)) = (Raw::enter(&broker), Raw::enter(&broker));
    // The broker refuses each MAD, and the refusals pile up unread.
    for number in 0..6000 {
        stalled.send_mad(
            via,
            Message::Request(Request { sender: id_in(slot, number), ..request.clone() }),
        );
    }
    thread::scope(|scope| {
        let third =
            scope.spawn(|| connect(&client(&broker), &listen(&peer, &options()), &options()));
        while !third.is_finished() {
            flooder.say(&FromClient::Call(1, Call::Survey(PortId(0))));
        }
        third.join().unwrap();
    });
}

#[test]
fn each_side_says_so_when_the_other_speaks_another_version() {
    let broker = broker();
    let raw = Raw::connect(&broker.socket);
    raw.send(b"ibcm\x00\x09");
    raw.is_dismissed_for("version 9 of the protocol, and we 1");

    let folder = tempfile::tempdir().unwrap();
    let (path, door) = (
        folder.path().join("s"),
        net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap(),
    );
    net::bind(&door, &SocketAddrUnix::new(&path).unwrap()).unwrap();
    net::listen(&door, 1).unwrap();
    let (refusal, _) = ibcm_tests::both(
        || Stack::builder().devices(ibcm::Devices::All).socket(&path).open().unwrap_err(),
        || {
            let line = Raw(net::accept(&door).unwrap());
            net::send(&line.0, b"ibcm\x00\x09", SendFlags::empty()).unwrap();
            assert_eq!(line.packet(), preamble());
        },
    );
    assert_eq!(refusal.kind(), ErrorKind::Protocol);
    assert!(refusal.to_string().contains("version 9 of its protocol, and this program version 1"));
}

#[test]
fn a_second_broker_on_a_socket_refuses_to_start_and_a_stale_file_stops_nobody() {
    let broker = broker();
    assert!(matches!(Server::open(settings(), &broker.socket, None), Err(Error::AlreadyServed(_))));
    client(&broker);

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("s");
    drop(Server::open(settings(), &path, None).unwrap());
    assert!(path.exists() && ibcm_broker::about(&path).unwrap().is_none());
    let named = Stack::builder().devices("absent0".parse().unwrap()).socket(&path).open();
    assert_eq!(named.unwrap_err().kind(), ErrorKind::NoDevice, "it goes on to look by itself");
    Server::open(settings(), &path, None).unwrap();
}

#[test]
fn a_file_that_is_no_socket_is_never_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("notes");
    std::fs::write(&path, "mine").unwrap();
    assert!(matches!(Server::open(settings(), &path, None), Err(Error::Path { .. })));
    assert_eq!(std::fs::read(path).unwrap(), b"mine");
}
