//! Async datagram sockets.

use std::net::Ipv4Addr;
use std::sync::Arc;

use ibcm::tokio::Datagram;
use ibcm::{ErrorKind, Peer};
use ibcm_tests::cancel::cut;
use ibcm_tests::{options, soft};
use tokio::task::JoinSet;

use crate::cases::asynchronous::run;

async fn bound() -> Datagram {
    Datagram::bind_with(&soft(), "0.0.0.0:0", &options()).await.unwrap()
}

async fn receive(socket: &Datagram) -> (Vec<u8>, Peer) {
    let mut bytes = [0; 64];
    let (length, sender) = socket.recv_from(&mut bytes).await.unwrap();
    (bytes[..length].to_vec(), sender)
}

#[test]
fn a_datagram_is_looked_up_sent_and_answered() {
    run(async {
        let (near, far) = (bound().await, bound().await);
        let address = far.reachable_address();
        near.send_to(b"question", address.to_string()).await.unwrap();
        let (bytes, sender) = receive(&far).await;
        assert_eq!((&bytes[..], sender.qpn()), (&b"question"[..], near.qpn()));
        far.send_to(b"answer", &sender).await.unwrap();
        assert_eq!(receive(&near).await.0, b"answer");

        let too_long = near.send_to(&vec![0; near.mtu() + 1], address).await.unwrap_err();
        let nobody = near.look_up(address.with_port(1)).await.unwrap_err();
        assert_eq!(
            [too_long.kind(), nobody.kind()],
            [ErrorKind::InvalidInput, ErrorKind::Rejected]
        );
    });
}

#[test]
fn more_senders_than_the_queue_holds_all_reach_receivers_that_are_often_dropped() {
    run(async {
        let (near, far, mut sends) = (Arc::new(bound().await), bound().await, JoinSet::new());
        let peer = near.peer(far.reachable_address()).await.unwrap();
        for number in 0..64 {
            let (near, peer) = (near.clone(), peer.clone());
            sends.spawn(async move { near.send_to(&[number], peer).await.unwrap() });
        }
        let mut received = Vec::new();
        while received.len() < 64 {
            received.extend(cut(receive(&far), 0, true).await.map(|(bytes, _)| bytes[0]));
        }
        received.sort();
        assert!(received.into_iter().eq(0..64));
        sends.join_all().await;
    });
}

#[test]
fn a_member_receives_a_group_until_it_leaves_even_if_its_join_was_dropped() {
    run(async {
        let group = Ipv4Addr::from(0xef00_0000 | rand::random_range(1..1 << 24));
        let (sender, member) = (bound().await, bound().await);
        cut(member.join(group), 0, false).await.transpose().unwrap();
        member.join(group).await.unwrap();
        sender.send_to(b"to all", (group, 0)).await.unwrap();
        assert_eq!(receive(&member).await.0, b"to all");
        member.leave(group).await.unwrap();
        sender.send_to(b"missed", (group, 0)).await.unwrap();
        sender.send_to(b"direct", member.reachable_address()).await.unwrap();
        assert_eq!(receive(&member).await.0, b"direct");
    });
}
