//! rdma_cm's rules, one test each. Those that need a port or a queue pair are in `tests/stack`.

use ibcm_mad::QpState;
use ibcm_mad::cm::Ece;

use super::*;

#[test]
fn an_id_migrates_with_its_pending_events() {
    let (mut client, ours, mut server, theirs) = accepted();
    client
        .cm
        .establish(client.now, ours)
        .and_then(|()| client.cm.disconnect(client.now, ours))
        .unwrap();
    client.talks(&mut server);
    let other = server.cm.create_channel();
    server.cm.migrate(theirs, other).unwrap();
    assert_eq!(server.events(), "");
    server.channel = other;
    assert_eq!(server.events(), "Established, Disconnected");
}

#[test]
fn ipv6_only_leaves_ipv4_alone() {
    for (ipv6_only, talk) in [(false, "REQ"), (true, "REQ, REJ 28")] {
        let (mut client, mut server) = pair();
        let (id, mut any) =
            (server.cm.create_id(server.channel, server.kind), binding(at("[::]:7000"), None));
        any.sharing.ipv6_only = ipv6_only;
        server.cm.bind(id, any).and_then(|()| server.cm.listen(id, 0)).unwrap();
        client.connect(SERVICE);
        assert_eq!(client.talks(&mut server), talk);
    }
}

#[test]
fn a_full_backlog_drops_the_request_with_no_rej_and_no_leak_so_that_a_retry_succeeds() {
    let (mut client, mut server) = pair();
    server.listen(SERVICE, 1);
    let _both = [client.connect(SERVICE), client.connect(SERVICE)];
    assert_eq!((client.talks(&mut server).as_str(), server.cm.connection_count()), ("REQ, REQ", 1));
    assert_eq!(server.events(), "ConnectRequest");
    client.waits();
    client.talks(&mut server);
    assert_eq!(server.events(), "ConnectRequest");
}

#[test]
fn a_request_not_yet_accepted_has_no_further_events_and_accept_fails_if_its_peer_gave_up() {
    let (mut client, ours, mut server, theirs) = requested();
    client.cm.destroy_id(client.now, ours);
    assert_eq!([client.talks(&mut server), server.events()], ["REJ 4", ""]);
    assert_eq!((server.accept(theirs), server.sent()), (Err(CallError::Abandoned), vec![]));
}

#[test]
fn a_slow_accept_and_a_slow_handling_of_rep_are_covered_by_mra() {
    let (mut client, ours, mut server, theirs) = requested();
    client.waits();
    assert_eq!(client.talks(&mut server), "REQ, MRA");
    assert!(client.cm.next_deadline().unwrap() > client.now + std::time::Duration::from_secs(60));
    server.accept(theirs).unwrap();
    server.talks(&mut client);
    server.waits();
    assert_eq!(server.talks(&mut client), "REP, MRA");
    client.cm.establish(client.now, ours).unwrap();
    assert_eq!([client.talks(&mut server), server.events()], ["RTU", "Established"]);
}

#[test]
fn no_disconnected_follows_connect_error() {
    let (mut client, ours, mut server, theirs) = accepted();
    server.cm.disconnect(server.now, theirs).unwrap();
    client.cm.abandon(client.now, ours);
    server.talks(&mut client);
    assert_eq!([client.events(), server.events()], ["", "Disconnected"]);
}

#[test]
fn no_rejected_follows_a_failed_connect_response() {
    let (mut client, ours, mut server, theirs) = accepted();
    server.cm.destroy_id(server.now, theirs);
    assert_eq!(server.talks(&mut client), "REJ 28");
    assert!(client.cm.establish(client.now, ours).is_err());
    client.cm.abandon(client.now, ours);
    assert_eq!(client.events(), "");
}

#[test]
fn notify_establishes_a_connection_whose_rtu_is_lost() {
    let (mut client, ours, mut server, theirs) = accepted();
    client.cm.establish(client.now, ours).unwrap();
    let late = client.sent();
    server.cm.notify(server.now, theirs).unwrap();
    assert_eq!((server.events().as_str(), server.cm.next_deadline()), ("Established", None));
    server.gets(&late[0]);
    assert_eq!(server.events(), "");
}

#[test]
fn destroy_cancels_resolution_connects_and_joins_and_no_event_follows() {
    let (mut client, ours, mut server, theirs) = requested();
    let [resolving, joining] = [(); 2].map(|()| client.bound("0.0.0.0:5000", None));
    client.cm.resolve_address(resolving, at(SERVICE)).unwrap();
    server.accept(theirs).unwrap();
    [ours, resolving, joining].into_iter().for_each(|id| _ = client.cm.destroy_id(client.now, id));
    client.cm.address_resolved(resolving, Err("late"));
    client.cm.joined(joining, at("239.1.2.3:0"), Err("late"));
    server.talks(&mut client);
    assert_eq!((client.events().as_str(), client.cm.connection_count()), ("", 0));
}

/// Returns the REQ and REP between IDs of these kinds, and a letter for each attribute that an end
/// then has: `a` for responder resources, `b` for the retry count, and `t` for the ACK timeout.
fn handshake(
    kinds: [QpType; 2],
    vendors: [u32; 2],
) -> (ibcm_mad::cm::Request, ibcm_mad::cm::Reply, [String; 2]) {
    let (mut client, mut server) = pair();
    [client.kind, server.kind] = kinds.map(|qp_type| IdKind { qp_type, ..IdKind::default() });
    let [asking, serving] = [0, 1].map(|side| {
        let mut params = params(10 + side as u32, b"");
        (
            params.responder_resources,
            params.initiator_depth,
            params.retry_count,
            params.rnr_retry_count,
        ) = (2, 3, 4, 5);
        params.ece = Ece { vendor: vendors[side], options: 100 + side as u32 };
        params
    });
    server.listen(SERVICE, 0);
    let ours = client.resolved(SERVICE, |_| {});
    client.cm.connect(client.now, ours, &asking).unwrap();
    let request = client.sent().remove(0);
    server.gets(&request);
    let (theirs, Event::ConnectRequest { params, .. }) = server.event() else {
        panic!("no request")
    };
    assert_eq!(params.ece, asking.ece);
    server.cm.accept(server.now, theirs, &serving).unwrap();
    let reply = server.sent().remove(0);
    client.gets(&reply);
    let attributes =
        [(&mut client, ours, 11), (&mut server, theirs, 10)].map(|(host, id, peer)| {
            let [receiving, sending] = [QpState::ReadyToReceive, QpState::ReadyToSend]
                .map(|state| host.cm.qp_attributes(id, state).unwrap());
            assert_eq!(receiving.peer_qpn, Some(Qpn(peer)));
            let letters = [
                receiving.responder_resources.map(|_| 'a'),
                sending.retry_count.map(|_| 'b'),
                sending.ack_timeout.map(|_| 't'),
            ];
            letters.into_iter().flatten().collect()
        });
    let (Message::Request(request), Message::Reply(reply)) = (request.message, reply.message)
    else {
        panic!("no handshake")
    };
    (request, reply, attributes)
}

#[test]
fn a_uc_handshake_gives_no_attribute_of_reliable_connections() {
    let (request, _, attributes) = handshake([QpType::Unreliable; 2], [0; 2]);
    assert_eq!((u8::from(request.transport), attributes), (1, ["", ""].map(String::from)));
    assert_eq!(handshake([QpType::Reliable; 2], [0; 2]).2, ["abt", "abt"]);
}

#[test]
fn an_xrc_handshake_joins_a_sender_to_a_receiver() {
    let (request, reply, attributes) = handshake([QpType::XrcInitiator, QpType::XrcTarget], [0; 2]);
    assert_eq!(
        (
            request.responder_resources,
            request.initiator_depth,
            request.retry_count,
            request.rnr_retry_count
        ),
        (0, 3, 0, 0)
    );
    assert_eq!((reply.qpn, reply.eecn, reply.srq, reply.initiator_depth), (Qpn(0), 11, true, 0));
    assert_eq!(attributes, ["bt", "at"]);
}

#[test]
fn a_listener_refuses_another_kind_of_connection() {
    let (mut client, mut server) = pair();
    client.kind.qp_type = QpType::Unreliable;
    server.listen(SERVICE, 0);
    client.connect(SERVICE);
    assert_eq!(client.talks(&mut server), "REQ, REJ 28");
}

#[test]
fn ece_is_answered_only_for_the_requests_vendor() {
    let answer = |vendors| handshake([QpType::Reliable; 2], vendors).1.ece;
    assert_eq!(answer([0x02c9; 2]), Ece { vendor: 0x02c9, options: 101 });
    assert_eq!([[0x02c9, 7], [0, 7], [0, 0]].map(answer), [Ece::default(); 3]);
}
