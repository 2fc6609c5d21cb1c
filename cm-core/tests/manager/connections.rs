//! What a handshake carries, and the order of its events.

use ibcm_mad::cm::PrivateDataTooLong;

use super::*;

fn too_long(limit: usize) -> Result<(), CallError> {
    Err(PrivateDataTooLong { length: limit + 1, limit }.into())
}

#[test]
fn terms_arrive_with_their_depths_crossed_and_private_data_up_to_the_limit() {
    let with = |qpn, bytes: &[u8], [resources, depth, retries, rnr_retries]: [u8; 4]| {
        let mut params = params(qpn, bytes);
        (params.responder_resources, params.initiator_depth) = (resources, depth);
        (params.retry_count, params.rnr_retry_count) = (retries, rnr_retries);
        params.psn = Psn(Psn::MASK);
        params
    };
    let (mut client, mut server) = pair();
    let listener = server.listen(SERVICE, 0);
    let ours = client.resolved(SERVICE, |_| {});
    assert_eq!(client.cm.connect(client.now, ours, &params(1, &[1; 57])), too_long(56));
    assert_eq!(client.sent(), []);
    client.cm.connect(client.now, ours, &with(1, &[1; 56], [8, 9, 5, 200])).unwrap();
    client.talks(&mut server);
    let (theirs, event) = server.event();
    assert_eq!(event, Event::ConnectRequest { listener, params: with(1, &[1; 56], [9, 8, 5, 7]) });

    assert_eq!(server.cm.prepare_accept(theirs, &params(2, &[2; 197])), too_long(196));
    assert_eq!(server.cm.accept(server.now, theirs, &params(2, &[2; 197])), too_long(196));
    assert_eq!(server.sent(), []);
    server.cm.accept(server.now, theirs, &with(2, &[2; 196], [3, 2, 1, 4])).unwrap();
    server.talks(&mut client);
    assert_eq!(client.event(), (ours, Event::ConnectResponse(with(2, &[2; 196], [2, 3, 0, 4]))));
}

#[test]
fn a_rejection_carries_148_bytes() {
    let (mut client, _, mut server, theirs) = requested();
    assert_eq!(server.cm.reject(server.now, theirs, &[3; 149]), too_long(148));
    server.cm.reject(server.now, theirs, &[3; 148]).unwrap();
    assert_eq!([server.talks(&mut client), server.events()], ["REJ 28", ""]);
    let (_, Event::Rejected(rejection)) = client.event() else { panic!() };
    assert_eq!((rejection.private_data, server.cm.connection_count()), (vec![3; 148], 0));
}

#[test]
fn each_end_gets_one_disconnected_whoever_asks() {
    for (crossing, exchange) in [(false, "DREQ"), (true, "DREQ, DREQ, DREP, DREP")] {
        let (mut client, ours, mut server, theirs) = connected();
        client.cm.disconnect(client.now, ours).unwrap();
        client.cm.disconnect(client.now, ours).unwrap();
        if crossing {
            server.cm.disconnect(server.now, theirs).unwrap();
        }
        assert_eq!(client.talks(&mut server), exchange);
        server.cm.disconnect(server.now, theirs).unwrap();
        assert_eq!(client.talks(&mut server), if crossing { "" } else { "DREP" });
        for mut host in [client, server] {
            host.waits();
            assert_eq!(host.events(), "Disconnected, TimeWaitExit");
            assert_eq!(host.cm.next_deadline(), None);
        }
    }
}

#[test]
fn silence_ends_in_one_event() {
    let (mut connecting, _) = pair();
    connecting.connect(SERVICE);
    let (_, _, accepting, _) = accepted();
    let (mut disconnecting, id, ..) = connected();
    disconnecting.cm.disconnect(disconnecting.now, id).unwrap();
    for (mut host, event) in
        [(connecting, "Unreachable"), (accepting, "Unreachable"), (disconnecting, "Disconnected")]
    {
        (0..15).for_each(|_| host.waits());
        assert_eq!(host.events(), "");
        host.waits();
        assert_eq!(host.events(), event);
    }
}

#[test]
fn a_disconnect_tells_silence_from_an_answer() {
    let (mut client, ours, mut server, theirs) = connected();
    client.cm.disconnect(client.now, ours).unwrap();
    server.cm.disconnect(server.now, theirs).unwrap();
    client.talks(&mut server);
    assert_eq!(client.events(), "Disconnected");
    assert!(!client.cm.disconnect_timed_out(ours));

    let (mut client, ours, ..) = connected();
    client.cm.disconnect(client.now, ours).unwrap();
    (0..16).for_each(|_| client.waits());
    assert_eq!(client.events(), "Disconnected");
    assert!(client.cm.disconnect_timed_out(ours));
}

#[test]
fn notify_stands_in_for_a_late_rtu() {
    let (mut client, ours, mut server, theirs) = accepted();
    client.cm.establish(client.now, ours).unwrap();
    server.cm.notify(server.now, theirs).unwrap();
    assert_eq!(server.events(), "Established");
    assert_eq!([client.talks(&mut server), server.events()], ["RTU", ""]);
}

#[test]
fn a_disconnect_need_not_wait_for_a_lost_rtu() {
    for server_asks in [false, true] {
        let (mut client, ours, server, theirs) = accepted();
        client.cm.establish(client.now, ours).unwrap();
        client.sent();
        let mut ends = [(client, ours), (server, theirs)];
        ends.rotate_left(server_asks.into());
        let [(mut first, asking), (mut second, answering)] = ends;
        first.cm.disconnect(first.now, asking).unwrap();
        assert_eq!(first.talks(&mut second), "DREQ");
        second.cm.disconnect(second.now, answering).unwrap();
        assert_eq!(first.talks(&mut second), "DREP");
        assert_eq!([first.events(), second.events()], ["Disconnected"; 2]);
    }
}

#[test]
fn a_request_that_its_sender_gave_up_cannot_be_accepted() {
    let (mut client, ours, mut server, theirs) = requested();
    client.cm.destroy_id(client.now, ours);
    assert_eq!([client.talks(&mut server), server.events()], ["REJ 4", ""]);
    assert_eq!(server.accept(theirs), Err(CallError::Abandoned));
    assert_eq!([client.cm.connection_count(), server.cm.connection_count()], [0, 0]);
}

#[test]
fn destroying_or_abandoning_tells_the_peer_and_leaves_nothing() {
    let endings: [fn(&mut Host, IdKey); 2] =
        [|host, id| _ = host.cm.destroy_id(host.now, id), |host, id| host.cm.abandon(host.now, id)];
    let swap = |(a, b, c, d)| (c, d, a, b);
    for end in endings {
        for ((mut host, id, mut peer, _), exchange, event) in [
            (swap(requested()), "REJ 28", "Rejected 28"),
            (accepted(), "REJ 28", "Rejected 28"),
            (swap(accepted()), "REJ 28", "Rejected 28"),
            (connected(), "DREQ", "Disconnected"),
            (swap(connected()), "DREQ", "Disconnected"),
        ] {
            end(&mut host, id);
            assert_eq!([host.talks(&mut peer), peer.events()], [exchange, event]);
            while host.cm.next_deadline().is_some() {
                host.waits();
            }
            assert_eq!((host.events().as_str(), host.cm.connection_count()), ("", 0));
        }
    }
}

#[test]
fn destroying_discards_unread_events_and_answers_a_dreq() {
    let (mut client, ours, mut server, theirs) = connected();
    client.cm.disconnect(client.now, ours).unwrap();
    client.talks(&mut server);
    assert!(server.cm.has_event(server.channel));
    server.cm.destroy_id(server.now, theirs);
    assert!(!server.cm.has_event(server.channel));
    assert_eq!([server.talks(&mut client), client.events()], ["DREP", "Disconnected"]);
}

#[test]
fn a_manager_connects_to_itself() {
    let mut host = Host::new();
    let echo = |host: &mut Host| host.sent().iter().for_each(|mad| host.gets(mad));
    host.listen(SERVICE, 0);
    let ours = host.connect(SERVICE);
    echo(&mut host);
    let (theirs, _) = host.event();
    host.accept(theirs).unwrap();
    echo(&mut host);
    host.cm.establish(host.now, ours).unwrap();
    echo(&mut host);
    assert_eq!(host.events(), "ConnectResponse, Established");
}
