//! The test network's delay, one-way partitions, pauses and chosen losses.

use std::time::{Duration, Instant};

use ibcm::testing::{CmMessage, Network};
use ibcm::{Access, ErrorKind};
use ibcm_tests::{TIMEOUT, nodes, options};

const MOMENT: Duration = Duration::from_millis(50);

#[test]
fn a_delay_holds_each_packet_back_and_keeps_the_order() {
    let network = Network::new(1);
    let [client, server] = nodes(&network);
    network.set_delay(MOMENT);
    let start = Instant::now();
    let (near, far) = network.connect(&client, &server, &options()).unwrap();
    near.send(b"first").unwrap();
    // Five packets were delayed: REQ, REP, RTU, the message and its ACK.
    assert!(start.elapsed() >= 5 * MOMENT);
    assert_eq!(
        near.send_timeout(b"second", Duration::ZERO).unwrap_err().kind(),
        ErrorKind::TimedOut
    );
    network.set_delay(Duration::ZERO);
    near.send(b"third").unwrap();
    for expected in ["first", "second", "third"] {
        assert_eq!(far.recv().unwrap().unwrap(), expected.as_bytes());
    }
}

#[test]
fn across_a_one_way_partition_a_message_arrives_and_its_acknowledgement_does_not() {
    let network = Network::new(1);
    let [client, server] = nodes(&network);
    let (near, far) = network.connect(&client, &server, &options()).unwrap();
    network.partition_one_way(&server, &client);
    assert_eq!(near.send_timeout(b"there", MOMENT).unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(far.recv().unwrap().unwrap(), b"there");
    network.heal(&client, &server);
    assert!(near.wait_settled(TIMEOUT).unwrap());
}

#[test]
fn a_paused_node_acts_on_nothing_until_it_resumes() {
    let network = Network::new(1);
    let [client, server] = nodes(&network);
    let (near, far) = network.connect(&client, &server, &options()).unwrap();
    let (memory, mut seen) = (far.domain().expose(4, Access::REMOTE_WRITE).unwrap(), [1; 4]);
    server.pause();
    near.write_timeout(memory.remote(), b"late", MOMENT).unwrap_err();
    far.send_timeout(b"held", MOMENT).unwrap_err();
    memory.read_at(0, &mut seen).unwrap();
    assert_eq!((seen, near.try_recv().unwrap_err().kind()), ([0; 4], ErrorKind::WouldBlock));

    server.resume();
    assert!(near.wait_settled(TIMEOUT).unwrap());
    memory.read_at(0, &mut seen).unwrap();
    assert_eq!((&seen, near.recv().unwrap().unwrap()), (b"late", b"held".to_vec()));
}

#[test]
fn just_one_cm_message_of_the_chosen_kind_is_lost() {
    use CmMessage::*;
    let network = Network::new(1);
    let [client, server] = nodes(&network);
    let chosen = [(&client, Req), (&server, Rep), (&client, Rtu), (&client, Dreq), (&server, Drep)];
    // The client never sends a REP, and no other message may be lost in its place.
    network.lose_next(&client, Rep);
    for (count, (sender, message)) in (1..).zip(chosen) {
        network.lose_next(sender, message);
        let (near, far) =
            network.connect(&client, &server, &options().resend_interval(4 * MOMENT)).unwrap();
        near.close().unwrap();
        assert!(far.wait_closed(TIMEOUT));
        assert_eq!(network.lost_packets(), count, "{message:?}");
    }
}
