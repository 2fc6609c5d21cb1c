//! Listeners and connects: what is agreed, what is refused, and how they end.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use ibcm::cm::Dropped;
use ibcm::mad::port::{Faults, FaultyPort};
use ibcm::{Devices, ErrorKind, Mtu, RejectReason, SoftConfig};
use ibcm_tests::{TIMEOUT, both, connect, eventually, listen, options, pair, pattern, soft};

#[test]
fn private_data_arrives_both_ways_at_its_limits() {
    let listener = listen(&soft(), &options().private_data(&[2; 196]));
    let (client, server) = connect(&soft(), &listener, &options().private_data(&[1; 56]));
    assert_eq!((server.private_data(), client.private_data()), (&[1; 56][..], &[2; 196][..]));
    assert_eq!(client.local_address(), server.peer_address());
    assert_eq!(server.local_address(), client.peer_address());
}

#[test]
fn one_byte_more_fails_at_the_call_and_sends_nothing() {
    let (stack, listener) = (soft(), listen(&soft(), &options()));
    let error =
        stack.connect_with(listener.addresses()[0], &options().private_data(&[1; 57])).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(error.to_string().contains("57 bytes of private data exceed the limit of 56"));
    assert_eq!(stack.counters().mads.sent, 0);
}

#[test]
fn a_port_with_no_listener_says_so() {
    let server = soft();
    let error = soft().connect((server.addresses()[0], 7471)).unwrap_err();
    let cause = "nothing listens on that port (REJ 8, invalid service ID)";
    let address = server.addresses()[0];
    assert_eq!(error.to_string(), format!("connect to {address}:7471 failed: {cause}"));
}

#[test]
fn a_refusal_carries_its_bytes_and_a_dropped_request_is_refused() {
    let (stack, listener) = (soft(), listen(&soft(), &options()));
    for bytes in [&b"busy"[..], b""] {
        let (error, ()) = both(
            || stack.connect_with(listener.addresses()[0], &options()).unwrap_err(),
            || {
                let request = listener.next_request().unwrap();
                if !bytes.is_empty() {
                    request.reject(bytes).unwrap();
                }
            },
        );
        let rejection = error.rejection().unwrap();
        assert_eq!(rejection.reason, RejectReason::Consumer);
        assert_eq!(rejection.private_data, [bytes, &vec![0; 148 - bytes.len()]].concat());
    }
}

#[test]
fn a_stack_connects_to_itself() {
    let stack = soft();
    let (client, server) = connect(&stack, &listen(&stack, &options()), &options());
    client.send(b"to myself").unwrap();
    assert_eq!(server.recv().unwrap().unwrap(), b"to myself");
}

#[test]
fn unequal_mtus_end_in_one_that_fits_both() {
    let narrow = SoftConfig::loopback().mtu(Mtu::Bytes512);
    let narrow = ibcm_tests::of_this_suite(
        ibcm_tests::builder().devices(Devices::Soft(narrow)).open().unwrap(),
    );
    for (from, to) in [(&soft(), &narrow), (&narrow, &soft())] {
        let (client, server) = connect(from, &listen(to, &options()), &options());
        for end in [&client, &server] {
            assert_eq!(end.qp_attributes().unwrap().mtu, Some(Mtu::Bytes512));
            assert_eq!(end.path().mtu, Mtu::Bytes512);
        }
        client.send(&pattern(4096)).unwrap();
        assert_eq!(server.recv().unwrap().unwrap(), pattern(4096));
    }
}

#[test]
fn options_reach_the_queue_pair_that_they_are_for() {
    let serving = options().responder_resources(2).initiator_depth(9).rnr_retry_count(4);
    let asking = options().responder_resources(5).initiator_depth(3).rnr_retry_count(6);
    let asking = asking.retry_count(1).type_of_service(104).ack_timeout(Duration::from_secs(4));
    let (client, server) = connect(&soft(), &listen(&soft(), &serving), &asking);
    let [client, server] = [client, server].map(|end| end.qp_attributes().unwrap());
    assert_eq!((client.initiator_depth, server.responder_resources), (Some(2), Some(2)));
    assert_eq!((client.responder_resources, server.initiator_depth), (Some(5), Some(5)));
    assert_eq!((client.rnr_retry_count, server.rnr_retry_count), (Some(4), Some(6)));
    for end in [client, server] {
        assert_eq!(end.retry_count, Some(1));
        assert_eq!(end.ack_timeout.unwrap().exponent(), 20);
        assert_eq!(end.address.unwrap().global.unwrap().traffic_class, 104);
    }
}

#[test]
fn a_silent_peer_ends_at_the_callers_deadline() {
    let mut faults = Faults::default();
    faults.receive_loss = 1.0;
    let deaf = ibcm_tests::builder().devices("soft".parse().unwrap());
    let deaf = deaf.wrap_ports(move |port| Arc::new(FaultyPort::new(port, faults))).open().unwrap();
    let (stack, listener) = (soft(), listen(&deaf, &options()));
    let brief = options().timeout(Duration::from_millis(50));
    let error = stack.connect_with(listener.addresses()[0], &brief).unwrap_err();
    assert_eq!((error.kind(), error.errno()), (ErrorKind::TimedOut, 110));
    eventually(|| stack.counters().connections == 0);
}

#[test]
fn requests_beyond_the_backlog_are_dropped_and_all_connect_in_the_end() {
    let (stack, server) = (soft(), soft());
    let listener = listen(&server, &options().backlog(1));
    let quick = options().resend_interval(Duration::from_millis(250));
    let address = listener.addresses()[0];
    thread::scope(|scope| {
        let clients: Vec<_> =
            (0..8).map(|_| scope.spawn(|| stack.connect_with(address, &quick))).collect();
        eventually(|| server.counters().mads.dropped(Dropped::BacklogFull) >= 7);
        let accepted: Vec<_> = (0..8).map(|_| listener.accept_timeout(TIMEOUT).unwrap()).collect();
        let connected = clients.into_iter().filter_map(|client| client.join().unwrap().ok());
        assert_eq!(connected.count(), accepted.len());
    });
}

#[test]
fn a_port_number_is_held_until_its_listener_is_dropped() {
    let stack = soft();
    let first = stack.listen("0.0.0.0:7471").unwrap();
    assert_eq!(stack.listen("[::]:7471").unwrap_err().kind(), ErrorKind::AddressInUse);
    drop(first);
    stack.listen("[::]:7471").unwrap();
}

#[test]
fn either_end_may_disconnect_and_the_other_needs_no_call_to_confirm() {
    let (client, server) = pair();
    client.close().unwrap();
    assert!(server.wait_closed(TIMEOUT));
    let (client, server) = pair();
    server.close().unwrap();
    assert_eq!(client.send(b"late").unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn a_shutdown_ends_every_wait_and_tells_the_peer() {
    let stack = soft();
    let listener = listen(&stack, &options());
    let (client, server) = connect(&soft(), &listener, &options());
    let ((), (accepting, receiving)) =
        both(|| stack.shut_down(), || both(|| listener.accept(), || server.recv()));
    assert_eq!(accepting.unwrap_err().kind(), ErrorKind::Stopped);
    assert_eq!(receiving.unwrap_err().kind(), ErrorKind::Stopped);
    assert_eq!(client.recv().unwrap(), None);
    assert_eq!(stack.listen("0.0.0.0:0").unwrap_err().kind(), ErrorKind::Stopped);
}

#[test]
fn threads_connect_and_drop_in_waves_and_nothing_is_left() {
    let (stack, server) = (soft(), soft());
    let listener = listen(&server, &options());
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for _ in 0..50 {
                    let client = stack.connect_with(listener.addresses()[0], &options()).unwrap();
                    client.send(b"hello").unwrap();
                }
            });
            scope.spawn(|| {
                for _ in 0..50 {
                    assert_eq!(listener.accept().unwrap().recv().unwrap().unwrap(), b"hello");
                }
            });
        }
    });
    eventually(|| stack.counters().connections + server.counters().connections == 0);
}

#[test]
fn a_server_that_leaves_before_the_client_has_confirmed_has_disconnected_and_not_refused() {
    let (stack, listener) = (soft(), listen(&soft(), &options().early_resends(false)));
    // Resends are put off, so that none can hide a message that was missed.
    let patient = options().resend_interval(TIMEOUT).early_resends(false);
    for _ in 0..20 {
        let (client, ()) = both(
            || stack.connect_with(listener.addresses()[0], &patient).unwrap(),
            || drop(listener.accept().unwrap()),
        );
        assert_eq!(client.recv_timeout(TIMEOUT / 4).unwrap(), None);
    }
}

#[test]
fn a_listener_with_options_that_no_acceptance_could_have_is_refused() {
    for wrong in [options().private_data(&[0; 197]), options().retry_count(8)] {
        let error = soft().listen_with("0.0.0.0:0", &wrong).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
    }
}
