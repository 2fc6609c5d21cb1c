//! Our own class version, between soft devices.

use std::sync::{Arc, Mutex};

use ibcm::cm::Dropped;
use ibcm::mad::port::{Envelope, TappedPort};
use ibcm::{Builder, Datagram, ErrorKind, Stack};
use ibcm_tests::{connect, eventually, listen, options, receive};

/// These stacks are never brokered, as a broker would count the drops in their place.
fn builder(beside_kernel: bool) -> Builder {
    Stack::builder().devices("soft".parse().unwrap()).beside_kernel(beside_kernel)
}

#[test]
fn two_ends_beside_the_kernel_connect_in_our_own_version_alone() {
    let folder = tempfile::tempdir().unwrap();
    let (file, seen) = (folder.path().join("client.pcap"), Arc::new(Mutex::new(Vec::new())));
    let log = seen.clone();
    let note = move |_, mad: &Envelope| log.lock().unwrap().push(mad.bytes[2]);
    let tapped =
        builder(true).wrap_ports(move |port| Arc::new(TappedPort::new(port, note.clone())));
    let stack = tapped.capture(&file).open().unwrap();
    let listener = listen(&builder(true).open().unwrap(), &options());
    let (client, server) = connect(&stack, &listener, &options());
    client.send(b"beside").unwrap();
    assert_eq!(server.recv().unwrap().unwrap(), b"beside");
    drop(client);
    assert_eq!(server.recv().unwrap(), None);
    stack.shut_down();

    let seen = seen.lock().unwrap();
    assert!(seen.len() >= 4 && seen.iter().all(|&version| version == 0x42), "{seen:?}");
    let capture = std::fs::read(file).unwrap();
    let headers = |version| {
        let start = [1, 7, version, 3, 0, 0, 0, 0];
        capture.windows(start.len()).filter(|bytes| *bytes == start).count()
    };
    assert!(headers(0x42) >= 4);
    assert_eq!(headers(2), 0);
}

#[test]
fn datagram_ports_are_looked_up_beside_the_kernel() {
    let bound = || Datagram::bind_with(&builder(true).open().unwrap(), "0.0.0.0:0", &options());
    let (near, far) = (bound().unwrap(), bound().unwrap());
    near.send_to(b"beside", far.reachable_address()).unwrap();
    assert_eq!(receive(&far).0, b"beside");
}

#[test]
fn every_listener_takes_our_own_version() {
    let (client, server) = (builder(true).open().unwrap(), ibcm_tests::soft());
    let (near, far) = connect(&client, &listen(&server, &options()), &options());
    near.send(b"beside").unwrap();
    assert_eq!(far.recv().unwrap().unwrap(), b"beside");
    let [near, far] =
        [client, server].map(|it| Datagram::bind_with(&it, "0.0.0.0:0", &options()).unwrap());
    near.send_to(b"beside", far.reachable_address()).unwrap();
    assert_eq!(receive(&far).0, b"beside");
}

#[test]
fn an_end_with_the_flag_leaves_the_standard_version_alone_and_says_so() {
    let [client, server] = [false, true].map(|is| builder(is).open().unwrap());
    let listener = listen(&server, &options());
    let brief = options().timeout(std::time::Duration::from_millis(200));
    // On a busy machine the time can be up before the request has left.
    eventually(|| {
        let error = client.connect_with(listener.addresses()[0], &brief).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
        server.counters().mads.dropped(Dropped::Unsupported) > 0
    });
    assert_eq!(server.counters().mads.sent, 0);

    let absent = listen(&client, &options()).addresses()[0];
    client.shut_down();
    let told = "Linux's CM was not asked, as --beside-kernel";
    eventually(|| server.connect_with(absent, &brief).unwrap_err().to_string().contains(told));
}

#[test]
fn the_two_options_exclude_each_other() {
    let error = builder(true).own_class(true).open().unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains("choose one"));
}
