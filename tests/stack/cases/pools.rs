//! Queue pairs that are made ahead, and used again.

use std::sync::Arc;
use std::time::Duration;

use ibcm::mad::Qpn;
use ibcm::{Connection, Listener, Options, QueueSizes, Stack};
use ibcm_tests::{TIMEOUT, both, connect, eventually, listen, options, soft};

/// Options with a short time-wait, which lasts one ACK timeout.
fn brisk() -> Options {
    options().ack_timeout(Duration::from_millis(100))
}

/// Connects, exchanges a message, and gives the client's queue pair number too.
fn used(client: &Stack, listener: &Listener, options: &Options) -> (Qpn, Connection, Connection) {
    let (near, far) = connect(client, listener, options);
    near.send(b"question").unwrap();
    assert_eq!(far.recv().unwrap().unwrap(), b"question");
    far.send(b"answer").unwrap();
    assert_eq!(near.recv().unwrap().unwrap(), b"answer");
    (far.terms().qpn, near, far)
}

#[test]
fn a_pool_fills_by_itself_and_serves_only_its_own_settings() {
    let (client, listener) = (soft(), listen(&soft(), &options()));
    let (pooled, peer) = (options().pool(3), listener.addresses()[0]);
    let prepare = |options: &Options, sends| {
        let sizes = QueueSizes::default().sends(sends);
        client.route(peer, options).unwrap().prepare::<()>(&sizes).unwrap()
    };
    drop(prepare(&options(), 4));
    client.fill_pools().unwrap();
    assert_eq!(client.counters().pooled, 0);
    drop(prepare(&pooled, 4));
    eventually(|| client.counters().pooled == 3);
    drop([prepare(&pooled, 5), prepare(&pooled.clone().no_keepalive(), 4)]);
    eventually(|| client.counters().pooled == 9);
    client.shut_down();
    assert_eq!(client.counters().pooled, 0);
}

#[test]
fn a_queue_pair_whose_dreq_was_answered_serves_the_same_peer_again_with_nothing_left_over() {
    let (client, listener, pooled) = (soft(), listen(&soft(), &brisk()), brisk().pool(1));
    let (first, near, far) = used(&client, &listener, &pooled);
    client.fill_pools().unwrap();
    far.send(b"never read").unwrap();
    drop(near);
    eventually(|| client.counters().pooled == 2);
    assert_eq!(used(&client, &listener, &pooled).0, first);
}

#[test]
fn a_queue_pair_with_no_drep_serves_other_peers_only() {
    let (client, pooled) = (soft(), brisk().pool(1));
    let [first, other] = [(); 2].map(|()| listen(&soft(), &brisk()));
    let (barred, near, far) = used(&client, &first, &pooled);
    client.fill_pools().unwrap();
    far.close().unwrap();
    assert!(near.wait_closed(TIMEOUT));
    drop(near);
    eventually(|| client.counters().pooled == 2);
    let (fresh, _near, _far) = used(&client, &first, &pooled);
    assert_ne!(fresh, barred);
    assert_eq!(used(&client, &other, &pooled).0, barred);
}

#[test]
fn a_long_time_wait_holds_no_more_queue_pairs_than_could_come_back() {
    let (client, listener) = (soft(), listen(&soft(), &options()));
    let (pooled, tag) = (options().ack_timeout(TIMEOUT / 2).pool(1), Arc::new(()));
    for _ in 0..10 {
        let route = client.route(listener.addresses()[0], &pooled).unwrap();
        let mut pending = route.prepare(&QueueSizes::default()).unwrap();
        // Its queue pair keeps the tag for as long as it lives.
        pending.post_recv((), tag.clone()).unwrap();
        let (near, _far) = both(|| pending.connect().unwrap(), || listener.accept().unwrap());
        near.close().unwrap();
    }
    eventually(|| Arc::strong_count(&tag) <= 1 + 2);
    assert!(Arc::strong_count(&tag) > 1, "they have all been kept until their time-wait was over");
}
