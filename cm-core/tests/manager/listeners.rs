//! Who gets a request, and who is refused.

use ibcm_cm_core::Dropped;
use ibcm_mad::QpState;
use ibcm_mad::cm::Transport;

use super::*;

#[test]
fn a_listener_takes_what_its_address_covers() {
    let (v6, taken) = ("[2001:db8::1]:7000", "REQ");
    for (bound, port, asked, exchange) in [
        (SERVICE, Some(PortId(0)), SERVICE, taken),
        ("0.0.0.0:7000", None, SERVICE, taken),
        ("[::]:7000", None, SERVICE, taken),
        ("[::]:7000", None, v6, taken),
        ("0.0.0.0:7000", None, v6, "REQ, REJ 28"),
        ("192.0.2.9:7000", None, SERVICE, "REQ, REJ 28"),
        ("192.0.2.1:7001", None, SERVICE, "REQ, REJ 8"),
        (SERVICE, Some(PortId(1)), SERVICE, "REQ, REJ 8"),
    ] {
        let (mut client, mut server) = pair();
        let listener = server.bound(bound, port);
        server.cm.listen(listener, 0).unwrap();
        client.connect(asked);
        assert_eq!(client.talks(&mut server), exchange, "{asked} at {bound}");
        assert_eq!(server.cm.connection_count(), usize::from(exchange == taken));
        let reason = exchange.strip_prefix("REQ, REJ");
        assert_eq!(client.events(), reason.map_or(String::new(), |code| format!("Rejected{code}")));
    }
}

#[test]
fn two_addresses_share_a_port() {
    let (mut client, mut server) = pair();
    for address in [SERVICE, "192.0.2.9:7000"] {
        let expected = server.listen(address, 0);
        let ours = client.connect(address);
        client.talks(&mut server);
        let (id, Event::ConnectRequest { listener, .. }) = server.event() else { panic!() };
        assert_eq!((listener, server.cm.local_address(id)), (expected, Some(at(address))));
        assert_eq!(server.cm.peer_address(id), client.cm.local_address(ours));
    }
}

#[test]
fn the_hosts_objection_counts_only_where_someone_listens() {
    let (mut client, mut server) = pair();
    server.objection = Some(RejectReason::InvalidGid);
    client.connect(SERVICE);
    assert_eq!(client.talks(&mut server), "REQ, REJ 8");
    assert_eq!(client.events(), "Rejected 8");
    server.listen(SERVICE, 0);
    client.connect(SERVICE);
    assert_eq!(client.talks(&mut server), "REQ, REJ 12");
}

#[test]
fn another_transport_or_an_unknown_mtu_is_refused() {
    for (transport, mtu, answer) in [
        (Transport::UnreliableConnected, Mtu::Bytes256, "REJ 28"),
        (Transport::ReliableConnected, Mtu::Unknown(0), "REJ 26, REQ"),
    ] {
        let (mut client, mut server) = pair();
        server.listen(SERVICE, 0);
        client.connect(SERVICE);
        let mut mad = client.sent().remove(0);
        let Message::Request(request) = &mut mad.message else { panic!() };
        (request.transport, request.mtu) = (transport, mtu);
        server.gets(&mad);
        assert_eq!(server.talks(&mut client), answer);
    }
}

#[test]
fn a_full_backlog_drops_and_the_retry_succeeds() {
    let (mut client, mut server) = pair();
    server.listen(SERVICE, 1);
    client.connect(SERVICE);
    client.connect(SERVICE);
    assert_eq!([client.talks(&mut server), server.events()], ["REQ, REQ", "ConnectRequest"]);
    assert_eq!(server.cm.counters().dropped(Dropped::BacklogFull), 1);
    client.waits();
    assert_eq!([client.talks(&mut server), server.events()], ["REQ, REQ, MRA", "ConnectRequest"]);
}

#[test]
fn an_unread_request_that_is_destroyed_leaves_the_backlog() {
    let (mut client, mut server) = pair();
    let listener = server.listen(SERVICE, 1);
    client.connect(SERVICE);
    client.talks(&mut server);
    let unread = server.cm.ids().find(|&id| id != listener).unwrap();
    server.cm.destroy_id(server.now, unread);
    client.connect(SERVICE);
    client.talks(&mut server);
    assert_eq!(server.events(), "ConnectRequest");
}

#[test]
fn a_destroyed_listener_refuses_its_unread_requests_but_not_those_read() {
    let (mut client, mut server) = pair();
    let listener = server.listen(SERVICE, 0);
    client.connect(SERVICE);
    client.connect(SERVICE);
    client.talks(&mut server);
    let (read, _) = server.event();
    let binding = server.cm.destroy_id(server.now, listener).unwrap();
    assert_eq!(binding.address.to_string(), SERVICE);
    assert_eq!(Vec::from_iter(server.cm.ids()), [read]);
    server.accept(read).unwrap();
    client.connect(SERVICE);
    assert_eq!([server.talks(&mut client), server.events()], ["REJ 28, REP, REQ, REJ 8", ""]);
}

#[test]
fn a_listener_migrates_with_its_unread_requests() {
    let (mut client, mut server) = pair();
    let listener = server.listen(SERVICE, 0);
    client.connect(SERVICE);
    client.talks(&mut server);
    assert_eq!(server.cm.poll_changed_channel(), Some(server.channel));
    let channels = [server.channel, server.cm.create_channel()];
    server.cm.migrate(listener, channels[1]).unwrap();
    let changed = Vec::from_iter(from_fn(|| server.cm.poll_changed_channel()));
    assert!(channels.iter().all(|channel| changed.contains(channel)));
    assert_eq!(channels.map(|channel| server.cm.has_event(channel)), [false, true]);
}

#[test]
fn the_mtu_steps_down_to_the_listeners_with_no_event() {
    for (port, option) in [(Mtu::Bytes1024, None), (Mtu::Bytes4096, Some(Mtu::Bytes1024))] {
        let (mut client, mut server) = pair();
        server.mtu = port;
        let listener = server.listen(SERVICE, 0);
        server.cm.options(listener).unwrap().mtu = option;
        let ours = client.connect(SERVICE);
        let first = client.sent().remove(0);
        server.gets(&first);
        assert_eq!(server.talks(&mut client), "REJ 26, REQ, REJ 26, REQ");
        let (theirs, _) = server.event();
        server.accept(theirs).unwrap();
        server.talks(&mut client);
        client.cm.establish(client.now, ours).unwrap();
        client.talks(&mut server);

        // A late copy of the first request names the same queue pair, and must not end it.
        server.gets(&first);
        assert_eq!(server.talks(&mut client), "REJ 26");
        assert_eq!([client.events(), server.events()], ["ConnectResponse", "Established"]);
        for (mut host, id) in [(client, ours), (server, theirs)] {
            let mtu = host.cm.qp_attributes(id, QpState::ReadyToReceive).unwrap().mtu;
            assert_eq!((mtu, host.cm.connection_count()), (Some(Mtu::Bytes1024), 1));
        }
    }
}

#[test]
fn a_refusal_of_the_smallest_mtu_is_reported() {
    let (mut client, mut server) = pair();
    server.listen(SERVICE, 0);
    server.objection = Some(RejectReason::InvalidMtu);
    client.connect(SERVICE);
    assert_eq!(client.talks(&mut server), ["REQ, REJ 26"; 5].join(", "));
    assert_eq!(client.events(), "Rejected 26");
}
