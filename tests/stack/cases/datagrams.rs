//! Datagram sockets, lookups and multicast.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use ibcm::cm::{EventKind, IdKind, Parameters, QpType};
use ibcm::mad::cm::SidrStatus;
use ibcm::mad::port::{Faults, FaultyPort};
use ibcm::mad::{QpState, Qpn};
use ibcm::{Datagram, ErrorKind, Gid, IbAddress, Options, PortSpace};
use ibcm_tests::{TIMEOUT, both, eventually, options, pattern, receive, soft};

fn bound(options: &Options) -> Datagram {
    Datagram::bind_with(&soft(), "0.0.0.0:0", options).unwrap()
}

fn any_group() -> Ipv4Addr {
    Ipv4Addr::from(0xef00_0000 | rand::random_range(1..1 << 24))
}

#[test]
fn a_datagram_reaches_its_port_after_one_lookup_and_can_be_answered() {
    let stack = soft();
    let (near, far) =
        (Datagram::bind_with(&stack, "0.0.0.0:0", &options()).unwrap(), bound(&options()));
    for length in [0, 1, near.mtu()] {
        near.send_to(&pattern(length), far.reachable_address()).unwrap();
        let (bytes, sender) = receive(&far);
        assert_eq!(
            (bytes, sender.qpn(), sender.ip()),
            (pattern(length), near.qpn(), near.reachable_address().ip())
        );
        far.send_to(b"reply", &sender).unwrap();
        assert_eq!(receive(&near).0, b"reply");
    }
    let mads = stack.counters().mads;
    assert_eq!(mads.sent - mads.resent, 1);
}

#[test]
fn a_datagram_above_the_mtu_fails_at_the_call_and_one_above_the_buffer_is_cut() {
    let (near, far) = (bound(&options()), bound(&options()));
    let error = near.send_to(&pattern(4097), far.reachable_address()).unwrap_err();
    assert!(
        error.kind() == ErrorKind::InvalidInput && error.to_string().contains("MTU of 4096"),
        "{error}"
    );
    near.send_to(b"longer", far.reachable_address()).unwrap();
    let mut short = [0; 4];
    assert_eq!((far.recv_from(&mut short).unwrap().0, &short), (4, b"long"));
}

#[test]
fn a_lookup_of_a_closed_port_or_another_kind_of_service_says_why() {
    let (near, far) = (bound(&options()), soft());
    let error = near.look_up((far.addresses()[0], 7007)).unwrap_err();
    assert_eq!(error.lookup_refusal().unwrap().0, SidrStatus::Unsupported);
    assert!(error.to_string().contains("nothing listens on that port"), "{error}");

    let in_one_space = options().port_space(PortSpace::InfiniBand);
    let (listener, socket) =
        (far.listen_with("0.0.0.0:7007", &in_one_space).unwrap(), bound(&in_one_space));
    assert_eq!(
        socket.look_up(listener.addresses()[0]).unwrap_err().lookup_refusal().unwrap().0,
        SidrStatus::Rejected
    );
    assert_eq!(
        far.connect_with(socket.reachable_address(), &in_one_space).unwrap_err().kind(),
        ErrorKind::Rejected
    );
    let on_ethernet =
        Datagram::bind_with(&far, "0.0.0.0:0", &options().port_space(PortSpace::IpOverIb));
    assert_eq!(on_ethernet.unwrap_err().kind(), ErrorKind::Unsupported);
}

#[test]
fn lookups_are_resent_until_they_are_answered() {
    let mut faults = Faults::default();
    (faults.send_loss, faults.receive_loss, faults.duplication) = (0.2, 0.2, 0.3);
    let lossy = ibcm_tests::builder().devices("soft".parse().unwrap());
    let stack =
        lossy.wrap_ports(move |port| Arc::new(FaultyPort::new(port, faults))).open().unwrap();
    let near = Datagram::bind_with(
        &stack,
        "0.0.0.0:0",
        &options().resend_interval(Duration::from_millis(200)),
    )
    .unwrap();
    let far = bound(&options().private_data(b"service"));
    eventually(|| {
        let peer = near.look_up(far.reachable_address()).unwrap();
        assert_eq!((peer.qpn(), &peer.private_data()[..8]), (far.qpn(), &b"service\0"[..]));
        stack.counters().mads.resent > 0
    });
}

#[test]
fn a_wrong_q_key_fails_the_lookup_and_its_datagram_is_dropped_and_counted() {
    let stack = soft();
    let any = IbAddress::new(Gid::default(), 0);
    let own_key = options().port_space(PortSpace::InfiniBand).qkey(0x1111);
    let [far, same] =
        [&stack, &soft()].map(|stack| Datagram::bind_with(stack, any, &own_key).unwrap());
    let other = Datagram::bind_with(&soft(), any, &own_key.clone().qkey(0x2222)).unwrap();
    assert!(
        other.look_up(far.reachable_address()).unwrap_err().to_string().contains("Q_Key 0x1111")
    );

    // A send to the sender of a datagram needs no lookup, so the wrong Q_Key reaches the wire.
    far.send_to(b"", same.reachable_address()).unwrap();
    let peer = receive(&same).1;
    other.send_to(b"wrong", &peer).unwrap();
    eventually(|| stack.counters().wrong_keys == 1);
    same.send_to(b"right", &peer).unwrap();
    assert_eq!(receive(&far).0, b"right");
}

#[test]
fn members_receive_a_group_until_they_leave_and_a_sender_never_does() {
    let (group, other_group) = (any_group(), any_group());
    let [sender, leaver, stayer] = [(); 3].map(|()| bound(&options()));
    for member in [&leaver, &stayer] {
        member.join(group).and_then(|_| member.join(other_group)).unwrap();
    }
    sender.send_to(b"first", (group, 0)).unwrap();
    assert_eq!([receive(&leaver).0, receive(&stayer).0], [b"first"; 2]);
    leaver.leave(group).unwrap();
    assert_eq!(leaver.leave(group).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert!(leaver.join(Ipv4Addr::LOCALHOST).is_err());

    sender.send_to(b"second", (group, 0)).unwrap();
    let (bytes, from) = receive(&stayer);
    assert_eq!(bytes, b"second");
    sender.send_to(b"third", (other_group, 0)).unwrap();
    assert_eq!(receive(&leaver).0, b"third");
    stayer.send_to(b"to the sender", &from).unwrap();
    assert_eq!(receive(&sender).0, b"to the sender");

    sender.join(group).unwrap();
    sender.send_to(b"my own", (group, 0)).unwrap();
    assert_eq!(receive(&sender).0, b"my own");
}

#[test]
fn a_shutdown_ends_a_wait_for_a_datagram() {
    let stack = soft();
    let socket = Datagram::bind(&stack, "0.0.0.0:0").unwrap();
    let (waited, ()) = both(|| socket.recv_from(&mut []), || stack.shut_down());
    assert_eq!(waited.unwrap_err().kind(), ErrorKind::Stopped);
}

#[test]
fn ids_look_up_accept_and_refuse_with_private_data() {
    let stack = soft();
    let channel = stack.event_channel();
    let next = || channel.next_event_timeout(TIMEOUT).unwrap().unwrap().kind;
    let kind = IdKind::from(PortSpace::Udp);
    assert_eq!(kind.qp_type, QpType::Datagram);
    let listener = channel.create_id_of(kind).unwrap();
    listener.bind((stack.addresses()[0], 7007)).and_then(|()| listener.listen(0)).unwrap();
    assert_eq!(listener.qp_attributes(QpState::Init).unwrap().qkey, Some(0x0123_4567));
    for accepts in [true, false] {
        let (client, mut parameters) = (channel.create_id_of(kind).unwrap(), Parameters::default());
        client.resolve_address(listener.local_address().unwrap(), TIMEOUT).unwrap();
        next();
        client.resolve_route(TIMEOUT).unwrap();
        next();
        parameters.private_data = vec![1; 181];
        assert!(client.connect(&parameters).unwrap_err().to_string().contains("limit of 180"));
        parameters.private_data.pop();
        client.connect(&parameters).unwrap();
        let EventKind::ConnectRequest(server, terms) = next() else { panic!("no request") };
        assert_eq!(terms.private_data, [1; 180]);
        (parameters.qpn, parameters.private_data) = (Some(Qpn(77)), vec![2; 136]);
        if accepts { server.accept(&parameters) } else { server.reject(&[2; 136]) }.unwrap();
        match next() {
            EventKind::ServiceFound(found) if accepts => {
                assert_eq!((found.qpn, found.private_data), (Qpn(77), vec![2; 136]))
            }
            EventKind::LookupError(error) if !accepts => {
                assert_eq!(error.lookup_refusal(), Some((SidrStatus::Rejected, &[2; 136][..])))
            }
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn leaving_discards_the_event_of_the_join() {
    let (stack, group) = (soft(), any_group());
    let channel = stack.event_channel();
    let id = channel.create_id_of(PortSpace::Udp.into()).unwrap();
    assert_eq!(id.join(group, TIMEOUT).unwrap_err().kind(), ErrorKind::WrongState);
    id.bind((stack.addresses()[0], 0)).and_then(|()| id.join(group, TIMEOUT)).unwrap();
    assert_eq!(id.join_send_only(group, TIMEOUT).unwrap_err().kind(), ErrorKind::AddressInUse);
    id.leave(group).unwrap();
    assert!(channel.next_event_timeout(Duration::ZERO).unwrap().is_none());
}

#[test]
fn a_peer_from_a_lookup_follows_its_service_to_a_new_queue_pair() {
    let (near, stack) = (bound(&options()), soft());
    let first = Datagram::bind_with(&stack, "0.0.0.0:7000", &options()).unwrap();
    let peer = near.look_up(first.reachable_address()).unwrap();
    drop(first);
    let second = Datagram::bind_with(&stack, "0.0.0.0:7000", &options()).unwrap();
    assert_ne!(second.qpn(), peer.qpn());
    eventually(|| {
        near.send_to(b"anyone?", &peer).unwrap();
        second.recv_from_timeout(&mut [0; 8], Duration::from_millis(100)).is_ok()
    });
}
