//! Tests of the ways in which RoCE adapters and their drivers differ from the soft device, on the
//! stand-in adapter. Those that need a subnet manager are in `tests/fabric/adapters.rs`.

use std::collections::HashSet;
use std::fs;

use ibcm::datapath::{Kind, Memory};
use ibcm::{Access, Connection, Datagram, ErrorKind, Options, QueueSizes, Queues, Stack};
use ibcm_datapath::backend::DeviceEvent;
use ibcm_tests::adapter::{Adapter, BNXT_RE, MLX4, MLX5_ROCE, PROFILES, Profile};
use ibcm_tests::opened_files::OpenedFiles;
use ibcm_tests::{TIMEOUT, both, connect, eventually, listen, options, pattern, receive};

fn open(profile: Profile) -> (Stack, Adapter) {
    let adapter = Adapter::new(profile);
    (adapter.play(Stack::builder().devices("soft".parse().unwrap())).open().unwrap(), adapter)
}

fn queued_pair(profile: Profile, sizes: &QueueSizes) -> [Connection<Queues<()>>; 2] {
    let (client, listener) = (open(profile).0, listen(&open(profile).0, &options()));
    let route = client.route(listener.addresses()[0], &options()).unwrap();
    let accept = || listener.next_request().unwrap().prepare(sizes).unwrap().accept().unwrap();
    both(|| route.prepare(sizes).unwrap().connect().unwrap(), accept).into()
}

#[test]
fn a_thousand_connects_open_no_file_of_sysfs_after_the_first() {
    let [(client, near), (server, far)] = [MLX5_ROCE; 2].map(open);
    let listener = listen(&server, &options());
    let address = listener.addresses()[0];
    let connect = || {
        both(|| client.connect_with(address, &options()).unwrap(), || listener.accept().unwrap())
    };
    let opened = OpenedFiles::under(&[near.sysfs(), far.sysfs()]);
    // First check that the watch sees a read of sysfs.
    client.ports();
    assert!(opened.take().contains(&"state".into()));
    connect();
    opened.take();
    (1..1000).for_each(|_| drop(connect()));
    assert_eq!(opened.take(), [""; 0]);
}

#[test]
fn the_kernels_type_of_service_marks_both_directions_unless_the_program_has_its_own() {
    let ((client, adapter), listener) = (open(MLX5_ROCE), listen(&open(MLX5_ROCE).0, &options()));
    let folder = adapter.sysfs().join("kernel/config/rdma_cm/mlx5-roce/ports/1");
    fs::create_dir_all(&folder)
        .and_then(|()| fs::write(folder.join("default_roce_tos"), "104\n"))
        .unwrap();
    let classes = |options: &Options| {
        let ends = <[_; 2]>::from(connect(&client, &listener, options));
        ends.map(|end| end.qp_attributes().unwrap().address.unwrap().global.unwrap().traffic_class)
    };
    assert_eq!(classes(&options()), [104; 2]);
    assert_eq!(classes(&options().type_of_service(96)), [96; 2]);
    assert_eq!(classes(&options().type_of_service(0)), [0; 2]);
    fs::write(folder.join("default_roce_tos"), "40\n").unwrap();
    eventually(|| classes(&options()) == [40; 2]);
}

#[test]
fn a_fatal_error_of_the_device_ends_all_that_is_on_it() {
    let (stack, adapter) = open(MLX5_ROCE);
    let listener = stack.listen((stack.addresses()[0], 0)).unwrap();
    let (_client, server) = connect(&open(MLX5_ROCE).0, &listener, &options());
    let socket = Datagram::bind(&stack, "0.0.0.0:0").unwrap();
    adapter.report(DeviceEvent::Fatal);
    assert_eq!(server.recv_timeout(TIMEOUT).unwrap_err().kind(), ErrorKind::DeviceRemoved);
    assert_eq!(listener.accept_timeout(TIMEOUT).unwrap_err().kind(), ErrorKind::DeviceRemoved);
    assert_eq!(
        socket.recv_from_timeout(&mut [], TIMEOUT).unwrap_err().kind(),
        ErrorKind::DeviceRemoved
    );
}

#[test]
fn an_error_of_a_completion_queue_ends_its_connection_or_socket_and_no_other() {
    let ((client, adapter), listener) = (open(MLX5_ROCE), listen(&open(MLX5_ROCE).0, &options()));
    let fail_newest = || {
        let queue = adapter.log().completion_queues.last().unwrap().0;
        adapter.report(DeviceEvent::CqError(queue));
    };
    let [other, failed] = [(); 2].map(|()| connect(&client, &listener, &options()));
    fail_newest();
    let error = failed.0.recv_timeout(TIMEOUT).unwrap_err();
    assert!(error.to_string().contains("completion queue"), "{error}");
    assert!(failed.1.wait_closed(TIMEOUT));

    let socket = Datagram::bind(&client, "0.0.0.0:0").unwrap();
    fail_newest();
    assert_eq!(socket.recv_from_timeout(&mut [], TIMEOUT).unwrap_err().kind(), ErrorKind::Transfer);
    other.0.send(b"still open").unwrap();
}

#[test]
fn a_device_that_advertises_windows_and_makes_none_lends_all_the_same() {
    let [mut host, mut target] = queued_pair(BNXT_RE, &QueueSizes::default().loans(1));
    assert!(!host.domain().device().limits().windows);
    let [empty, mut data] = [&host, &target].map(|end| end.domain().buffer(100).unwrap());
    data.fill_from(&pattern(100)).unwrap();
    let loan = host.batch().lend(empty, Access::REMOTE_WRITE, ()).unwrap();
    assert!(!loan.peer_can_invalidate());
    target.batch().write(data, loan.remote(), ()).unwrap();
    target.next_completion(TIMEOUT).unwrap().status.unwrap();
    host.batch().revoke(loan).unwrap();
    let back = host.next_completion(TIMEOUT).unwrap();
    assert_eq!((back.kind, &back.buffers[0][..]), (Kind::Loan, &pattern(100)[..]));

    let refused = target.batch().send_and_invalidate((), 1, ()).map(drop).unwrap_err();
    assert_eq!(ibcm::Error::from(refused.error).kind(), ErrorKind::Unsupported);
}

#[test]
fn inline_data_arrives_whatever_the_device_grants() {
    // No device grants the second size.
    for (profile, size) in PROFILES.into_iter().flat_map(|it| [(it, 20), (it, 1000)]) {
        let [mut client, mut server] =
            queued_pair(profile, &QueueSizes::default().inline_bytes(size));
        let (message, buffer) = (pattern(size as usize), server.domain().buffer(1000).unwrap());
        server.post_recv(buffer, ()).unwrap();
        let mut batch = client.batch();
        batch.send_inline(&message, ()).unwrap();
        batch.submit().unwrap();
        assert_eq!(
            server.next_completion(TIMEOUT).unwrap().buffers[0][..],
            message,
            "{}",
            profile.name
        );
    }
}

#[test]
fn the_stale_flags_of_mlx4_make_no_immediate_data_of_a_key() {
    let [mut host, mut target] = queued_pair(MLX4, &QueueSizes::default().loans(1));
    let buffer = host.domain().buffer(8).unwrap();
    host.post_recv((), ()).unwrap();
    let key = host.batch().lend(buffer, Access::REMOTE_WRITE, ()).unwrap().remote().key();
    target.batch().send_and_invalidate((), key, ()).unwrap();
    let message = host.next_completion(TIMEOUT).unwrap();
    assert_eq!((message.invalidated, message.immediate), (Some(key), None));
}

#[test]
fn a_reply_does_not_take_the_packet_type_for_its_service_level() {
    let (stack, adapter) = open(MLX5_ROCE);
    let [near, far] =
        [&open(MLX5_ROCE).0, &stack].map(|it| Datagram::bind(it, "0.0.0.0:0").unwrap());
    near.send_to(b"question", far.reachable_address()).unwrap();
    far.send_to(b"answer", receive(&far).1).unwrap();
    assert_eq!(receive(&near).0, b"answer");
    assert_eq!(Vec::from_iter(adapter.log().addresses.iter().map(|it| it.service_level)), [0]);
}

#[test]
fn relaxed_ordering_reaches_the_device_only_when_it_is_asked_for() {
    let (stack, adapter) = open(MLX5_ROCE);
    let domain = stack.domain(stack.addresses()[0]).unwrap();
    let memory = || Memory::zeroed(4096).unwrap();
    domain.pool_in(memory(), 64).unwrap();
    domain.pool_in(memory().with_relaxed_ordering(), 64).unwrap();
    domain.expose_memory(memory().with_relaxed_ordering(), Access::REMOTE_WRITE).unwrap();
    let relaxed = Vec::from_iter(
        adapter.log().regions.iter().map(|it| it.contains(Access::RELAXED_ORDERING)),
    );
    assert_eq!(relaxed, [false, true, true]);
}

#[test]
fn completion_queues_are_spread_over_the_interrupt_vectors() {
    let ((client, adapter), listener) = (open(MLX5_ROCE), listen(&open(MLX5_ROCE).0, &options()));
    eventually(|| {
        // Other tests in this process take completion vectors from the same counter, so the number
        // of queues that are made between two connections is varied.
        let queues = adapter.log().completion_queues.len();
        (0..queues % 3).for_each(|_| drop(Datagram::bind(&client, "0.0.0.0:0")));
        connect(&client, &listener, &options());
        HashSet::<u16>::from_iter(adapter.log().completion_queues.iter().map(|it| it.1)).len() == 8
    });
}

#[test]
fn a_connection_agrees_on_the_vendor_options_that_both_devices_have() {
    let with = |ece_options| open(Profile { ece_options, ..MLX5_ROCE });
    for (ours, theirs, agreed) in
        [(Some(0b110), Some(0b011), 0b010), (Some(0b110), None, 0), (None, Some(0b011), 0)]
    {
        let ((client, near), (server, far)) = (with(ours), with(theirs));
        let (connection, _server) = connect(&client, &listen(&server, &options()), &options());
        connection.send(b"hello").unwrap();
        assert_eq!([near, far].map(|it| it.log().ece_options.clone()), [[agreed]; 2]);
    }
}
