//! Whole lookups between a client and a server, with and without loss.

use super::*;

#[test]
fn every_status_and_all_private_data_arrive() {
    let now = Instant::now();
    for status in (0..=u8::MAX).map(SidrStatus::from) {
        let ((mut client, id, request), mut server) = (asked(now, SERVER), Lookups::default());
        let incoming = server.receive(now, CLIENT, request).unwrap();
        let received = incoming.request();
        assert_eq!((received.service_id, received.private_data), (QUESTION.service_id, [7; 216]));
        let admitted = server.admit(incoming);
        server.answer(now, admitted, &Answer { status, ..ANSWER }).unwrap();
        assert_eq!(server.answer(now, admitted, &ANSWER), Err(NotPending));
        assert!(client.receive(now, SERVER, sent(&mut server, CLIENT)).is_none());
        let Some((ended, Event::Answered(reply))) = client.poll_event() else { panic!() };
        let SidrReply { qpn, qkey, private_data, .. } = *reply;
        assert_eq!(
            Answer { status: reply.status, qpn, qkey, private_data },
            Answer { status, ..ANSWER }
        );
        assert_eq!((ended, client.next_deadline(), server.poll_event()), (id, None, None));
    }
}

#[test]
fn any_pattern_of_loss_raises_a_lookup_once_and_ends_it_once() {
    // Two bits for each of the four tries: whether its request is lost, and its reply.
    for losses in 0..=u8::MAX {
        let mut now = Instant::now();
        let ((mut client, id, request), mut server) = (asked(now, SERVER), Lookups::default());
        let (mut raised, mut expected) = (0, Event::TimedOut);
        for attempt in 0..4 {
            if attempt > 0 {
                assert_eq!(sent(&mut client, SERVER), request);
            }
            let lost = losses >> (2 * attempt);
            if lost & 1 == 0 {
                if let Some(incoming) = server.receive(now, CLIENT, request.clone()) {
                    raised += 1;
                    let admitted = server.admit(incoming);
                    server.answer(now, admitted, &ANSWER).unwrap();
                }
                let reply = sent(&mut server, CLIENT);
                if lost & 2 == 0 {
                    expected = answered(&reply);
                    assert!(client.receive(now, SERVER, reply).is_none());
                    break;
                }
            }
            now += INTERVAL;
            assert_eq!((client.next_deadline(), client.poll_event()), (Some(now), None));
            client.handle_timers(now);
        }
        assert_eq!(raised, usize::from(losses & 0x55 != 0x55));
        assert_eq!((client.poll_event(), client.poll_event()), (Some((id, expected)), None));
        assert_eq!((client.next_deadline(), client.poll_transmit()), (None, None));
        assert_eq!(client.counters().sent, client.counters().resent + 1);
    }
}

#[test]
fn a_reply_counts_only_from_the_host_that_was_asked() {
    let now = Instant::now();
    let (local, routed) = (via(5, None, 0), via(5, Some(2), 64));
    for (to, wrong, right) in [
        (SERVER, via(0, Some(3), 64), via(0xffff, Some(2), 63)),
        (SERVER, Via { port: PortId(1), ..SERVER }, SERVER),
        (via(0, Some(2), 1), via(0, Some(3), 1), SERVER),
        (local, via(6, None, 0), via(5, Some(2), 0)),
        (via(5, Some(2), 1), via(6, None, 0), local),
        (routed, via(5, Some(3), 64), via(6, Some(2), 63)),
    ] {
        let (mut client, id, request) = asked(now, to);
        let reply = serve(&mut Lookups::default(), now, CLIENT, &request);
        for (from, event) in [(wrong, None), (right, Some((id, answered(&reply)))), (right, None)] {
            assert!(client.receive(now, from, reply.clone()).is_none());
            assert_eq!(client.poll_event(), event);
        }
        let drops = [Dropped::WrongSender, Dropped::UnknownConnection];
        assert_eq!(drops.map(|cause| client.counters().dropped(cause)), [1, 1]);
    }
}

#[test]
fn release_cancels_ours_and_rejects_an_unanswered_one() {
    let now = Instant::now();
    let ((mut client, id, request), mut server) = (asked(now, SERVER), Lookups::default());
    let admitted = admit(&mut server, now, CLIENT, &request);
    for _ in 0..2 {
        client.release(now, id);
        server.release(now, admitted);
    }
    let reply = sent(&mut server, CLIENT);
    assert_eq!(reply_in(&reply).status, SidrStatus::Rejected);
    assert!(client.receive(now, SERVER, reply).is_none());
    assert_eq!(
        (client.poll_event(), client.next_deadline(), client.poll_transmit()),
        (None, None, None)
    );
}

#[test]
fn open_lookups_never_share_a_request_id_and_any_interval_is_safe() {
    let now = Instant::now();
    let mut client = Lookups::default();
    let ids = [Duration::ZERO, Duration::MAX].map(|interval| {
        let params = LookupParams { interval, ..QUESTION };
        client.resolve(now, SERVER, &params, &mut CountingChoices::below_wrap(1));
        let Message::SidrRequest(request) = sent(&mut client, SERVER).message else { panic!() };
        request.request_id
    });
    assert_eq!(
        (ids, client.next_deadline()),
        ([u32::MAX, 1], Some(now + Duration::from_millis(1)))
    );
}

#[test]
fn another_class_version_is_dropped_and_counters_add_up() {
    let now = Instant::now();
    let ((client, _, request), mut server) = (asked(now, SERVER), Lookups::default());
    assert!(server.receive(now, CLIENT, CmMad { class_version: 1, ..request }).is_none());
    let total = client.counters() + server.counters() + server.counters();
    assert_eq!((total.sent, total.received, total.dropped(Dropped::Unsupported)), (1, 2, 2));
}
