//! IDs that are destroyed at awkward moments, and endings that coincide.

use std::collections::HashSet;
use std::net::Ipv4Addr;
use std::sync::{Barrier, OnceLock};
use std::thread;
use std::time::Duration;

use ibcm::ErrorKind;
use ibcm::cm::EventKind;
use ibcm::testing::{Network, force_qp_error};
use ibcm_tests::{TIMEOUT, eventually, nodes, options};

use super::ends::End;
use super::in_new_process;

#[test]
fn an_id_is_destroyed_while_its_event_is_held() {
    let [near, far] = nodes(&Network::new(0)).map(|node| End::new(node.stack()));
    let (listener, address) = far.listen(0);
    let client = near.ask(address, TIMEOUT);
    let held = far.next();
    assert_eq!(held.id, listener.key());
    drop(listener);
    let EventKind::ConnectRequest(server, _) = &held.kind else { panic!("{held:?}") };
    server.accept(&far.parameters()).unwrap();

    let held = near.next();
    drop(client);
    assert!(matches!(held.kind, EventKind::ConnectResponse(_)));
    far.expect(1, |kind| matches!(kind, EventKind::Rejected(_)));
}

#[test]
fn ids_with_unread_events_or_an_unanswered_disconnect_go_and_the_channel_carries_on() {
    let nodes = nodes::<3>(&Network::new(0));
    let [near, dead, live] = nodes.each_ref().map(|node| End::new(node.stack()));
    let [(_first, to_dead), (_second, to_live)] = [&dead, &live].map(|end| end.listen(0));
    // A destroy that waited for an answer would wait for over an hour.
    let unanswered = [near.ask(to_dead, 2 * TIMEOUT)];
    let _servers = dead.serve(&near, &unanswered);
    nodes[1].kill();
    unanswered[0].disconnect().unwrap();

    let [unread, other] = [(); 2].map(|()| near.channel.create_id().unwrap());
    for id in [&unread, &other] {
        id.resolve_address(to_live, TIMEOUT).unwrap();
        eventually(|| id.resolved().is_some());
        id.resolve_route(TIMEOUT).unwrap();
    }
    drop((unread, unanswered));
    for _ in ["address", "route"] {
        assert_eq!(near.next().id, other.key());
    }
    other.connect(&near.parameters()).unwrap();
    let others = [other];
    let _servers = live.serve(&near, &others);
    assert!(near.is_quiet());
}

#[test]
fn threads_create_and_destroy_ids_from_the_first_use() {
    const THREADS: usize = 16;
    const EACH: usize = 200;
    in_new_process(&[], || {
        let (network, start, first) = (Network::new(0), Barrier::new(THREADS), OnceLock::new());
        let work = || {
            start.wait();
            let [own] = nodes(&network);
            let channel = first.get_or_init(|| own.stack().event_channel());
            let bound = |_| {
                drop(channel.create_id().unwrap());
                let id = channel.create_id().unwrap();
                id.bind(Ipv4Addr::UNSPECIFIED).unwrap();
                id
            };
            (0..EACH).map(bound).collect::<Vec<_>>()
        };
        let ids: Vec<_> = thread::scope(|scope| {
            let threads: Vec<_> = (0..THREADS).map(|_| scope.spawn(work)).collect();
            threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
        });
        let keys: HashSet<_> = ids.iter().map(|id| id.key()).collect();
        let ports: HashSet<_> = ids.iter().map(|id| id.local_address().unwrap().port()).collect();
        assert_eq!([keys.len(), ports.len()], [THREADS * EACH; 2]);
    });
}

#[test]
fn a_qp_error_a_peers_disconnect_and_a_lost_neighbour_give_one_cause_in_any_order() {
    let orders = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];
    let network = Network::new(0);
    let [client, server] = nodes(&network);
    for order in orders.map(Some).into_iter().chain([None; 20]) {
        let quick = options().resend_interval(Duration::from_millis(250));
        let (near, far) = network.connect(&client, &server, &quick).unwrap();
        let blows: [&(dyn Fn() + Sync); 3] =
            [&|| force_qp_error(&near), &|| far.disconnect(), &|| {
                network.partition(&client, &server)
            }];
        match order {
            Some(order) => order.into_iter().for_each(|blow| blows[blow]()),
            None => thread::scope(|scope| blows.into_iter().for_each(|blow| _ = scope.spawn(blow))),
        }
        let cause = || near.recv_timeout(TIMEOUT).map_err(|error| error.kind());
        let first = cause();
        assert!(matches!(first, Ok(None) | Err(ErrorKind::Transfer)), "{order:?}: {first:?}");
        network.heal(&client, &server);
        assert!(near.wait_closed(TIMEOUT) && far.wait_closed(TIMEOUT), "{order:?}");
        assert_eq!(cause(), first, "{order:?}");
    }
    eventually(|| [&client, &server].iter().all(|node| node.stack().counters().connections == 0));
}
