//! The bounds and the orders of events that docs/troubleshooting.md promises.

use std::time::Duration;

use ibcm_cm_core::RandomChoices;

use super::*;

/// A host whose timers have random jitter, as real ones do.
fn jittery(seed: u8) -> Host {
    let mut cm = Manager::new(Box::new(RandomChoices::from_seed([seed; 32])));
    Host { channel: cm.create_channel(), cm, ..Host::new() }
}

#[test]
fn a_disconnect_from_a_dead_peer_ends_once_within_87_seconds() {
    for (seed, server_asks) in (0..50).zip([false, true].into_iter().cycle()) {
        let (mut client, mut server) = (jittery(seed), jittery(!seed));
        server.listen(SERVICE, 0);
        let ours = client.connect(SERVICE);
        client.talks(&mut server);
        let (theirs, _) = server.event();
        server.accept(theirs).unwrap();
        server.talks(&mut client);
        client.cm.establish(client.now, ours).unwrap();
        client.talks(&mut server);

        let (mut host, id) = if server_asks { (server, theirs) } else { (client, ours) };
        host.events();
        let start = host.now;
        host.cm.disconnect(start, id).unwrap();
        while !host.cm.has_event(host.channel) {
            host.waits();
        }
        assert!((68..87).contains(&(host.now - start).as_secs()), "{:?}", host.now - start);
        host.waits();
        assert_eq!(host.events(), "Disconnected, TimeWaitExit");
        assert_eq!(host.cm.next_deadline(), None);
    }
}

#[test]
fn a_lost_request_is_resent_at_the_interval_that_the_user_set() {
    for wish in [10, 300, 20_000].map(Duration::from_millis) {
        let (mut client, mut server, interval) = (jittery(1), jittery(2), Timeout::at_least(wish));
        server.listen(SERVICE, 0);
        let id = client.resolved(SERVICE, |options| {
            (options.cm_timeout, options.early_resends) = (interval, false)
        });
        let start = client.now;
        client.cm.connect(start, id, &params(1, b"")).unwrap();
        assert_eq!(client.sent().len(), 1);
        client.waits();
        let ratio = (client.now - start).div_duration_f64(interval.duration());
        assert!((1.0..1.27).contains(&ratio), "{wish:?}: {ratio}");
        assert_eq!([client.talks(&mut server), server.events()], ["REQ", "ConnectRequest"]);
    }
}

#[test]
fn a_lost_request_or_reply_is_resent_early_by_default_and_a_lookup_is_not() {
    let (mut client, mut server) = (jittery(1), jittery(2));
    let wait = |host: &mut Host| {
        let (before, _lost) = (host.now, host.sent());
        host.waits();
        host.now - before
    };
    server.listen(SERVICE, 0);
    client.connect(SERVICE);
    assert!(wait(&mut client) < Duration::from_millis(25));
    assert_eq!(client.talks(&mut server), "REQ");
    let (request, _) = server.event();
    server.accept(request).unwrap();
    assert!(wait(&mut server) < Duration::from_millis(25));
    assert_eq!([server.talks(&mut client), client.events()], ["REP", "ConnectResponse"]);

    let mut asker = jittery(3);
    asker.kind.qp_type = ibcm_cm_core::id::QpType::Datagram;
    asker.connect(SERVICE);
    assert!(wait(&mut asker) > Duration::from_secs(4));
}

#[test]
fn a_qp_error_a_peers_disconnect_and_a_neighbour_change_end_in_one_event_in_any_order() {
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        // Each bit says whether MADs get through after that step.
        for deliveries in 0..8 {
            let (mut client, ours, mut server, theirs) = connected();
            let mut seen = Vec::new();
            for (step, blow) in order.into_iter().enumerate() {
                match blow {
                    // The owner of a queue pair disconnects when the queue pair fails.
                    0 => client.cm.disconnect(client.now, ours).unwrap(),
                    1 => server.cm.disconnect(server.now, theirs).unwrap(),
                    _ => client.cm.address_resolved(ours, Err("the next hop has failed")),
                }
                if deliveries >> step & 1 == 1 {
                    client.talks(&mut server);
                } else {
                    let _lost = (client.sent(), server.sent());
                }
                seen.push(client.events());
            }
            while client.cm.next_deadline().is_some() {
                client.waits();
            }
            seen.push(client.events());
            seen.retain(|events| !events.is_empty());
            assert_eq!(seen.join(", "), "Disconnected, TimeWaitExit", "{order:?}, {deliveries}");
        }
    }
}

#[test]
fn a_removed_device_leaves_no_connection_behind_not_even_a_closing_one() {
    for is_closing in [false, true] {
        let (mut client, ours, ..) = connected();
        if is_closing {
            client.cm.destroy_id(client.now, ours);
        }
        client.cm.device_removed(client.now, PortId(1), || "another has gone");
        assert_eq!(client.cm.connection_count(), 1);
        client.cm.device_removed(client.now, PortId(0), || "it has gone");
        assert_eq!(client.cm.connection_count(), 0);
    }
}

#[test]
fn an_id_that_refuses_alternate_paths_answers_a_lap_with_no_event() {
    let (mut client, ours, mut server, theirs) = connected();
    server.cm.options(theirs).unwrap().refuses_alternates = true;
    client.cm.load_alternate(client.now, ours, link(client.mtu)).unwrap();
    assert_eq!(client.talks(&mut server), "LAP, APR");
    assert_eq!([client.events(), server.events()], ["AlternateRefused(Some(Unsupported))", ""]);
}
