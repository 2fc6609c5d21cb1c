//! What a connection's life costs in allocations, once the tables have grown.

use ibcm_test_kit::allocator::{Counting, allocations};

use super::*;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Passes on the one MAD that `from` has to send.
fn deliver(from: &mut Side, to: &mut Side) -> Option<Incoming> {
    let bytes = from.cm.poll_transmit().unwrap().mad.to_bytes();
    to.cm.receive(to.now, to.link.via(), &bytes)
}

fn connect_and_disconnect(client: &mut Side, server: &mut Side) {
    client.id = client.cm.connect_with(
        client.now,
        &mut client.link,
        &proposal(),
        ResendPolicy::Early,
        ibcm_mad::cm::CLASS_VERSION,
    );
    let incoming = deliver(client, server).unwrap();
    server.id = server.cm.admit(incoming, server.link, None);
    server.cm.accept_with(server.now, server.id, &acceptance(), ResendPolicy::Early).unwrap();
    deliver(server, client);
    client.confirm();
    deliver(client, server);
    client.disconnect();
    deliver(client, server);
    server.disconnect();
    deliver(server, client);
    for side in [client, server] {
        side.run_out_timers();
        assert_eq!(from_fn(|| side.cm.poll_event()).last(), Some((side.id, Event::TimeWaitOver)));
        side.release();
        assert!(side.is_empty());
    }
}

#[test]
fn each_end_allocates_only_its_connection() {
    let (mut client, mut server) = pair();
    let mut count = |cycles| {
        let before = allocations();
        for _ in 0..cycles {
            connect_and_disconnect(&mut client, &mut server);
        }
        allocations() - before
    };
    // The server's two tables of closed requests take this long to fill.
    count(10_000);
    assert_eq!(count(1000), 2 * 1000);
}
