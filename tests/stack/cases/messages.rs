//! Data on an open connection, by copy and in the application's own buffers.

use std::thread;
use std::time::Duration;

use ibcm::datapath::{Kind, WcStatus};
use ibcm::{Access, ErrorKind, QueueSizes, Remote};
use ibcm_tests::{TIMEOUT, both, connect, listen, options, pair, pattern, soft};

#[test]
fn messages_keep_their_order_and_bounds_when_the_reader_is_behind() {
    let (client, server) = pair();
    let lengths = || (0..=4096).step_by(64);
    both(
        move || lengths().for_each(|length| client.send(&pattern(length)).unwrap()),
        || {
            for length in lengths() {
                assert_eq!(server.recv().unwrap().unwrap(), pattern(length));
            }
            assert_eq!(server.recv().unwrap(), None);
        },
    );
}

#[test]
fn the_server_may_speak_first() {
    let (client, server) = pair();
    server.send(b"welcome").unwrap();
    assert_eq!(client.recv().unwrap().unwrap(), b"welcome");
}

#[test]
fn a_receive_that_times_out_loses_nothing() {
    let (client, server) = pair();
    assert_eq!(server.recv_timeout(Duration::ZERO).unwrap_err().kind(), ErrorKind::TimedOut);
    client.send(b"now").unwrap();
    assert_eq!(server.recv().unwrap().unwrap(), b"now");
}

#[test]
fn a_message_that_is_too_long_ends_the_connection_with_its_cause_at_both_ends() {
    let (client, server) = pair();
    let (sending, receiving) = both(|| client.send(&pattern(4097)), || server.recv());
    assert!(sending.is_err());
    assert_eq!(receiving.unwrap_err().failure(), Some(WcStatus::LocalLength));
    assert!(client.wait_closed(TIMEOUT) && server.wait_closed(TIMEOUT));
}

#[test]
fn many_threads_write_and_read_through_one_connection() {
    const PART: usize = 50_000;
    let (client, server) = pair();
    let rights = Access::REMOTE_READ | Access::REMOTE_WRITE;
    let memory = server.domain().expose(20 * PART, rights).unwrap();
    let data = pattern(memory.len());
    thread::scope(|scope| {
        for (index, part) in data.chunks(PART).enumerate() {
            let place = memory.remote().slice((index * PART) as u64, PART as u64).unwrap();
            let client = &client;
            scope.spawn(move || {
                let mut back = vec![0; PART];
                client.write(place, part).and_then(|()| client.read(place, &mut back)).unwrap();
                assert_eq!(back, part);
            });
        }
    });
    let mut all = vec![0; data.len()];
    memory.read_at(0, &mut all).unwrap();
    assert_eq!(all, data);
}

#[test]
fn a_wrong_key_fails_the_write_and_the_peer_learns_of_the_end() {
    let (client, server) = pair();
    let error = client.write(Remote::new(4096, 1, 8), b"intruder").unwrap_err();
    assert_eq!(error.failure(), Some(WcStatus::RemoteAccess));
    assert!(server.wait_closed(TIMEOUT));
}

#[test]
fn own_buffers_come_back_with_their_tags_even_after_the_end() {
    let (stack, listener) = (soft(), listen(&soft(), &options()));
    let sizes = QueueSizes::default();
    let (mut client, mut server) = both(
        || {
            let route = stack.route(listener.addresses()[0], &options()).unwrap();
            route.prepare::<u8>(&sizes).unwrap().connect().unwrap()
        },
        || {
            let request = listener.next_request().unwrap();
            let pool = request.domain().pool(3, 64).unwrap();
            let mut pending = request.prepare::<u8>(&sizes).unwrap();
            (0..3).for_each(|tag| pending.post_recv(pool.take().unwrap(), tag).unwrap());
            pending.accept().unwrap()
        },
    );
    let pool = client.domain().pool(2, 64).unwrap();
    let mut batch = client.batch();
    batch.send(pool.take().unwrap(), 10).unwrap().unsignalled();
    batch.send(pool.take().unwrap(), 11).unwrap().immediate(7);
    batch.submit().unwrap();
    for tag in [10, 11] {
        let done = client.next_completion(TIMEOUT).unwrap();
        assert_eq!((done.tag, done.kind, done.status), (tag, Kind::Send, Ok(())));
    }
    assert_eq!(pool.available(), 2);
    client.close().unwrap();

    let expected = [(0, Ok(()), None), (1, Ok(()), Some(7)), (2, Err(WcStatus::Flushed), None)];
    for expected in expected {
        let done = server.next_completion(TIMEOUT).unwrap();
        assert_eq!(((done.tag, done.status, done.immediate), done.buffers.len()), (expected, 1));
    }
    assert_eq!(server.next_completion(TIMEOUT).unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn an_unsignalled_request_that_nothing_followed_comes_back_at_the_end() {
    let (stack, listener) = (soft(), listen(&soft(), &options()));
    let route = stack.route(listener.addresses()[0], &options()).unwrap();
    let (mut client, server) = both(
        || route.prepare(&QueueSizes::default()).unwrap().connect().unwrap(),
        || listener.accept().unwrap(),
    );
    client.batch().send((), "last").unwrap().unsignalled();
    server.recv().unwrap();
    server.close().unwrap();
    assert_eq!(client.next_completion(TIMEOUT).unwrap().tag, "last");
    assert_eq!(client.next_completion(TIMEOUT).unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn a_keepalive_is_not_seen_by_a_live_peer() {
    let eager = options().keepalive(Duration::from_millis(1));
    let (client, server) = connect(&soft(), &listen(&soft(), &options()), &eager);
    assert_eq!(
        client.recv_timeout(Duration::from_millis(50)).unwrap_err().kind(),
        ErrorKind::TimedOut
    );
    client.send(b"first").unwrap();
    assert_eq!(server.recv().unwrap().unwrap(), b"first");
}

#[test]
fn a_read_against_a_depth_of_zero_says_so() {
    let (client, _server) =
        connect(&soft(), &listen(&soft(), &options().responder_resources(0)), &options());
    let error = client.read(Remote::new(0, 0, 1), &mut [0]).unwrap_err();
    assert!(error.to_string().contains("read depth of 0"), "{error}");
}
