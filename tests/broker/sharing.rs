//! What clients share, and what each keeps to itself.

use std::time::Duration;

use ibcm::cm::Sharing;
use ibcm::{ErrorKind, PortSpace, RejectReason};
use ibcm_broker::protocol::{Call, FromBroker, FromClient};
use ibcm_broker::{Held, status};
use ibcm_cm_core::State;
use ibcm_tests::{both, connect, eventually, listen, options, soft};

use crate::raw::Raw;
use crate::{broker, builder, client, metric};

#[test]
fn clients_share_the_port_numbers_and_reach_each_other() {
    let broker = broker();
    let (one, other) = (client(&broker), client(&broker));
    let listener = listen(&one, &options());
    let taken = other.listen(listener.local_address()).unwrap_err();
    assert_eq!(taken.kind(), ErrorKind::AddressInUse);

    let (near, far) = connect(&other, &listener, &options());
    near.send(b"next door").unwrap();
    assert_eq!(far.recv().unwrap().unwrap(), b"next door");
    let address = listener.local_address();
    drop(listener);
    eventually(|| other.listen(address).is_ok());
}

#[test]
fn a_request_waits_a_while_for_a_port_to_be_opened_again() {
    let (broker, peer) = (broker(), soft());
    let server = client(&broker);
    let address = listen(&server, &options()).addresses()[0];
    let is_closed = || status(&broker.socket).unwrap().unwrap().rows.is_empty();
    eventually(is_closed);
    let refusal = peer.connect_with(address, &options()).unwrap_err();
    assert_eq!(refusal.rejection().unwrap().reason, RejectReason::InvalidServiceId);

    // An overloaded machine may miss the time, so it may take more than one try.
    let requests = || metric(&broker, r#"ibcm_mads_total{direction="received",message="REQ"}"#);
    eventually(|| {
        drop(server.listen(address).unwrap());
        eventually(is_closed);
        let before = requests();
        let reopen = || {
            eventually(|| requests() > before);
            let listener = server.listen_with(address, &options()).unwrap();
            listener.accept_timeout(Duration::from_secs(5))
        };
        both(|| peer.connect_with(address, &options()), reopen).0.is_ok()
    });
}

#[test]
fn the_status_has_each_listener_and_connection_until_it_ends() {
    let (broker, peer) = (broker(), soft());
    let plain = options().early_resends(false);
    let listener = listen(&client(&broker), &plain);
    let (theirs, ours) = connect(&peer, &listener, &plain);
    let held = || {
        status(&broker.socket)
            .unwrap()
            .unwrap()
            .rows
            .into_iter()
            .map(|row| row.held)
            .collect::<Vec<_>>()
    };
    eventually(|| matches!(held()[..], [_, Held::Connection { state: State::Established, .. }]));
    let [Held::Listener { local: bound, .. }, Held::Connection { local, peer, qpns, retries, .. }] =
        held()[..]
    else {
        panic!("{:?}", held());
    };
    assert_eq!(
        (bound, local, peer),
        (listener.local_address(), ours.local_address(), theirs.local_address())
    );
    assert_eq!((qpns, retries), ([Some(theirs.terms().qpn), Some(ours.terms().qpn)], 0));
    drop((ours, listener));
    eventually(|| held().is_empty());
}

#[test]
fn a_client_that_dies_has_its_requests_refused_and_its_port_freed() {
    let (broker, peer, other) = (broker(), soft(), soft());
    let address = ibcm::Address::from((client(&broker).addresses()[0], 7000));
    let (raw, _) = Raw::enter(&broker);
    raw.say(&FromClient::Call(1, Call::Bind(address, PortSpace::Tcp, Sharing::default())));
    let port = Some(ibcm_cm_core::PortId(0));
    let binding = ibcm_cm_core::id::Binding {
        address,
        service_id: address.service_id(PortSpace::Tcp),
        port,
        sharing: Sharing::default(),
    };
    raw.say(&FromClient::Call(2, Call::Listen(binding)));
    eventually(|| !status(&broker.socket).unwrap().unwrap().rows.is_empty());

    let reason = |stack: &ibcm::Stack| {
        stack.connect_with(address, &options()).unwrap_err().rejection().unwrap().reason
    };
    let (pending, ()) =
        both(|| reason(&peer), move || assert!(matches!(raw.hear(), FromBroker::Mad(..))));
    assert_eq!((pending, reason(&other)), (RejectReason::Consumer, RejectReason::InvalidServiceId));
    client(&broker).listen(address).unwrap();
}

#[test]
fn the_broker_and_the_library_count_the_same_handshakes() {
    let (broker, peer) = (broker(), soft());
    let stack = client(&broker);
    let _open = connect(&stack, &listen(&peer, &options()), &options());
    stack.connect_with((peer.addresses()[0], 9), &options()).unwrap_err();
    let mads = stack.counters().mads;
    let received: Vec<_> = mads.rejects_received.iter().collect();
    assert!(matches!(received[..], [(RejectReason::InvalidServiceId, 1..)]), "{received:?}");
    // There is one REJ for each class version, and one more for each REQ that was resent early.
    eventually(|| {
        let sent = peer.counters().mads.rejects_sent.of(RejectReason::InvalidServiceId);
        sent >= 2
            && sent == metric(&broker, r#"ibcm_rejects_total{direction="received",reason="8"}"#)
    });
    let (bound, _) = mads.setup.buckets().find(|&(_, count)| count == 1).unwrap();
    assert!(mads.setup.len() == 1 && (bound / 2..bound).contains(&mads.setup.total()));
    assert_eq!(metric(&broker, r#"ibcm_setup_seconds_count{side="active"}"#), 1);
}

#[test]
fn a_clients_capture_has_its_own_mads_only() {
    let (broker, peer, folder) = (broker(), soft(), tempfile::tempdir().unwrap());
    let file = folder.path().join("own.pcap");
    let stack = builder(&broker).capture(&file).open().unwrap();
    let empty = file.metadata().unwrap().len();
    let _anothers = connect(&peer, &listen(&client(&broker), &options()), &options());
    assert_eq!(file.metadata().unwrap().len(), empty);
    let _own = connect(&peer, &listen(&stack, &options()), &options());
    eventually(|| (file.metadata().unwrap().len() - empty) / 256 >= 3);
}
