//! Clients that hold very many resources, or send very many messages.

use ibcm_broker::protocol::{FromBroker, FromClient, preamble};
use ibcm_cm_core::id::IdKey;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags};

use crate::raw::Raw;
use crate::{any, bind, broker, client, host};

#[test]
fn a_call_behind_a_full_socket_needs_no_receiving_thread() {
    let broker = broker();
    let host = host(&broker);
    (0..50_000).for_each(|id| host.leave(IdKey::from(id), any(0)));
    assert_eq!(bind(&host, 7000).address, any(7000));
}

#[test]
fn a_user_has_one_unread_status_at_a_time() {
    let broker = broker();
    let host = host(&broker);
    (2000..6000).for_each(|port| host.listen(&bind(&host, port)).unwrap());
    let ask = || {
        let raw = Raw::connect(&broker.socket);
        raw.send(&preamble());
        raw.say(&FromClient::Status);
        raw
    };
    let stalled = ask();
    assert!(matches!(stalled.hear(), FromBroker::Row(_)));
    let next = ask();
    // Connecting a new client takes the broker several turns of its loop.
    client(&broker);
    assert_eq!(net::recv(&next.0, &mut [0; 1], RecvFlags::DONTWAIT), Err(Errno::AGAIN));
    drop(stalled);
    assert!(matches!(next.hear(), FromBroker::Row(_)));
}

#[test]
fn clients_that_have_exited_keep_no_new_one_out() {
    use ibcm::cm::{EventKind, Parameters};

    let (broker, peer) = (broker(), ibcm_tests::soft());
    let channel = peer.event_channel();
    let listener = channel.create_id().unwrap();
    listener.bind((peer.addresses()[0], 7471)).and_then(|()| listener.listen(0)).unwrap();
    // The peer never answers a DREQ.
    let accept = |number| loop {
        if let EventKind::ConnectRequest(id, _) = channel.next_event().unwrap().kind {
            let mut parameters = Parameters::default();
            parameters.qpn = Some(ibcm::mad::Qpn(100 + number));
            break id.accept(&parameters).map(|()| id).unwrap();
        }
    };
    let mut held = Vec::new();
    for number in 0..u32::from(ibcm_broker::Slot::LAST.0) + 10 {
        let (stack, options) = (crate::client(&broker), ibcm_tests::options());
        let connect = || stack.connect_with((peer.addresses()[0], 7471), &options).unwrap();
        held.push(ibcm_tests::both(connect, || accept(number)).1);
    }
    assert!(crate::metric(&broker, "ibcm_connections") > 0);
}
