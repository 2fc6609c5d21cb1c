//! Each fault of `ibcm::testing` does what it says.

use std::io::Read;
use std::net::Ipv4Addr;
use std::time::Duration;

use ibcm::testing::{Network, force_qp_error};
use ibcm::{Datagram, Devices, ErrorKind, Mtu, SoftConfig};
use ibcm_tests::{TIMEOUT, both, eventually, listen, nodes, options, receive};

use super::in_new_process;

#[test]
fn the_seed_decides_which_packets_are_lost() {
    let survivors = |seed| {
        let network = Network::new(seed);
        let [near, far] = nodes(&network)
            .map(|node| Datagram::bind_with(&node.stack(), "0.0.0.0:0", &options()).unwrap());
        let send = |number| near.send_to(&[number], far.reachable_address()).unwrap();
        send(0);
        network.set_loss(0.5);
        (1..=40).for_each(send);
        let mut arrived = Vec::new();
        while arrived.len() as u64 + network.lost_packets() < 41 {
            arrived.extend(receive(&far).0);
        }
        arrived
    };
    let first = survivors(1);
    assert!((10..30).contains(&first.len()), "{first:?}");
    assert_eq!(survivors(1), first);
    assert_ne!(survivors(2), first);
}

#[test]
fn loss_strikes_the_handshake_of_a_node_that_is_added_later() {
    let network = Network::new(0);
    network.set_loss(1.0);
    let [client, server] = nodes(&network);
    let quick = options().resend_interval(Duration::from_millis(500));
    both(
        || network.connect(&client, &server, &quick).unwrap(),
        || {
            eventually(|| network.lost_packets() > 0);
            assert_eq!(server.stack().counters().mads.received, 0);
            network.set_loss(0.0);
        },
    );
    assert!(client.stack().counters().mads.resent > 0);
}

#[test]
fn a_partition_parts_two_nodes_only_and_what_it_held_up_arrives_once_it_heals() {
    let network = Network::new(0);
    let [one, other, third] = nodes(&network);
    let patient = options().ack_timeout(Duration::from_secs(1));
    let (near, far) = network.connect(&one, &other, &patient).unwrap();
    network.partition(&one, &other);
    for (from, to) in [(&near, &far), (&far, &near)] {
        let brief = Duration::from_millis(50);
        assert_eq!(from.send_timeout(b"held up", brief).unwrap_err().kind(), ErrorKind::TimedOut);
        assert_eq!(to.recv_timeout(brief).unwrap_err().kind(), ErrorKind::TimedOut);
    }
    network.connect(&one, &third, &options()).unwrap();
    network.connect(&third, &other, &options()).unwrap();
    network.heal(&other, &one);
    for end in [&near, &far] {
        assert_eq!(end.recv_timeout(TIMEOUT).unwrap().unwrap(), b"held up");
    }
}

#[test]
fn multicast_crosses_neither_a_partition_nor_into_another_network() {
    const GROUP: Ipv4Addr = Ipv4Addr::new(239, 1, 2, 3);
    let (network, another) = (Network::new(0), Network::new(0));
    let ([member, parted, near], [stranger]) = (nodes(&network), nodes(&another));
    network.partition(&member, &parted);
    let [member, parted, stranger, near] = [member, parted, stranger, near].map(|node| {
        let socket = Datagram::bind_with(&node.stack(), (node.address(), 0), &options()).unwrap();
        socket.join(GROUP).unwrap();
        socket
    });
    for sender in [parted, stranger] {
        sender.send_to(b"from afar", (GROUP, 0)).unwrap();
        receive(&sender);
    }
    near.send_to(b"from near", (GROUP, 0)).unwrap();
    assert_eq!(receive(&member).0, b"from near");
}

#[test]
fn a_killed_node_tells_nobody_and_restarts_while_its_old_handles_live() {
    let network = Network::new(0);
    let [client, server] = nodes(&network);
    let listener = server.stack().listen("0.0.0.0:7471").unwrap();
    let (near, far) = network.connect(&client, &server, &options()).unwrap();
    let guid = || server.stack().ports()[0].status.unwrap().node_guid;
    let old_guid = guid();
    server.kill();
    assert_eq!(far.recv().unwrap_err().kind(), ErrorKind::Stopped);
    assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::Stopped);
    let brief = options().timeout(Duration::from_millis(50));
    let error = client.stack().connect_with((server.address(), 7471), &brief).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);

    for _ in 0..3 {
        let stack = server.restart().unwrap();
        assert_eq!((stack.addresses(), guid()), (vec![server.address()], old_guid));
        stack.listen("0.0.0.0:7471").unwrap();
        network.connect(&client, &server, &options()).unwrap();
    }
    assert!(near.is_open());
}

#[test]
fn a_forced_error_ends_one_connection_with_its_cause() {
    let network = Network::new(0);
    let [client, server] = nodes(&network);
    let [(near, far), (spared, _far)] =
        [(); 2].map(|()| network.connect(&client, &server, &options()).unwrap());
    force_qp_error(&near);
    let error = near.recv_timeout(TIMEOUT).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Transfer, "{error}");
    assert!(far.wait_closed(TIMEOUT));
    spared.send(b"still open").unwrap();
}

#[test]
fn forced_errors_end_a_nodes_connections_and_streams_and_spare_its_datagrams() {
    let network = Network::new(0);
    let [client, server] = nodes(&network);
    let (near, _far) = network.connect(&client, &server, &options()).unwrap();
    let listener = listen(&server.stack(), &options());
    let (mut stream, _accepted) = both(
        || client.stack().connect_stream(listener.addresses()[0], &options()).unwrap(),
        || listener.accept_stream().unwrap(),
    );
    let socket = Datagram::bind_with(&client.stack(), "0.0.0.0:0", &options()).unwrap();
    client.force_qp_errors();
    let cause = near.recv().unwrap_err();
    assert_eq!(cause.kind(), ErrorKind::Transfer);
    assert!(stream.read(&mut [0]).unwrap_err().to_string().contains(cause.cause_text()));
    socket.send_to(b"spared", socket.reachable_address()).unwrap();
    assert_eq!(receive(&socket).0, b"spared");
}

#[test]
fn a_node_takes_the_settings_of_a_soft_device_and_no_other_device() {
    let network = Network::new(0);
    let narrow = || Devices::Soft(SoftConfig::loopback().mtu(Mtu::Bytes512));
    let node = network.add_node_with(move |builder| builder.devices(narrow())).unwrap();
    node.restart().unwrap();
    assert_eq!(network.connect(&node, &node, &options()).unwrap().0.path().mtu, Mtu::Bytes512);
    let error = network.add_node_with(|builder| builder.devices(Devices::All)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
}

#[test]
fn no_variable_reaches_a_node() {
    let names = ["DEVICE", "SOCKET", "HOSTS", "ADDRESS", "CAPTURE", "BESIDE_KERNEL"]
        .map(|name| format!("IBCM_{name}"));
    in_new_process(&names.each_ref().map(|name| (name.as_str(), "/dev/null/nothing")), || {
        ibcm::Stack::on("soft").unwrap_err();
        let network = Network::new(0);
        let [client, server] = nodes(&network);
        network.connect(&client, &server, &options()).unwrap();
    });
}
