//! As with TCP, 256 KiB can be on the way before a sender waits for its peer to read.

use std::io::{Read, Write};

use ibcm::Stream;
use ibcm_tests::{TIMEOUT, both, listen, options, pair, pattern, soft};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::join;

use crate::cases::{asynchronous, asynchronous_streams};

const ON_THE_WAY: usize = 256 * 1024;

fn streams() -> (Stream, Stream) {
    let listener = listen(&soft(), &options());
    let (near, far) = both(
        || soft().connect_stream(listener.addresses()[0], &options()).unwrap(),
        || listener.accept_stream().unwrap(),
    );
    [&near, &far].iter().for_each(|end| end.set_timeout(TIMEOUT));
    (near, far)
}

#[test]
fn messages_are_acknowledged_while_the_receiver_makes_no_call() {
    let ((near, far), all) = (pair(), pattern(ON_THE_WAY));
    all.chunks(1024).for_each(|message| near.send_timeout(message, TIMEOUT).unwrap());
    for message in all.chunks(1024) {
        assert_eq!(far.recv_timeout(TIMEOUT).unwrap().unwrap(), message);
    }
}

#[test]
fn async_messages_are_acknowledged_while_the_receiver_makes_no_call() {
    asynchronous::run(async {
        let ((near, far), all) = (asynchronous::pair(&options()).await, pattern(ON_THE_WAY));
        for message in all.chunks(1024) {
            near.send(message).await.unwrap();
        }
        for message in all.chunks(1024) {
            assert_eq!(far.recv().await.unwrap().unwrap(), message);
        }
    });
}

#[test]
fn small_writes_are_gathered_and_leave_with_no_further_call() {
    for size in [1, 100, 20_000] {
        let ((mut near, mut far), all) = (streams(), pattern(ON_THE_WAY));
        all.chunks(size).for_each(|part| near.write_all(part).unwrap());
        let mut read = vec![0; all.len()];
        far.read_exact(&mut read).unwrap();
        assert!(read == all);
    }
}

#[test]
fn small_async_writes_are_gathered_and_leave_with_no_further_call() {
    asynchronous::run(async {
        let ((mut near, mut far), all) = (asynchronous_streams::pair().await, pattern(ON_THE_WAY));
        for byte in all.chunks(1) {
            near.write_all(byte).await.unwrap();
        }
        let mut read = vec![0; all.len()];
        far.read_exact(&mut read).await.unwrap();
        assert!(read == all);
    });
}

#[test]
fn flushed_writes_of_a_byte_do_not_use_up_the_credits() {
    let ((mut near, mut far), all) = (streams(), pattern(200));
    for byte in all.chunks(1) {
        near.write_all(byte).and_then(|()| near.flush()).unwrap();
    }
    let mut read = vec![0; all.len()];
    far.read_exact(&mut read).unwrap();
    assert_eq!(read, all);
}

#[test]
fn shutdown_fails_if_the_end_of_file_cannot_reach_the_peer() {
    let network = ibcm::testing::Network::new(0);
    let [client, server] = ibcm_tests::nodes(&network);
    let hasty = options().ack_timeout(std::time::Duration::from_millis(100));
    asynchronous::run(async {
        let (listener, address) = asynchronous::listen(&server.stack(), &hasty).await;
        let stack = client.stack();
        let (near, _far) =
            join!(ibcm::tokio::Stream::connect(&stack, address, &hasty), listener.accept_stream());
        let mut near = near.unwrap();
        near.write_all(b"x").await.unwrap();
        near.flush().await.unwrap();
        network.partition(&client, &server);
        near.shutdown().await.unwrap_err();
    });
}

#[test]
fn an_async_stream_that_a_panic_drops_is_no_clean_end() {
    asynchronous::run(async {
        let (mut near, mut far) = asynchronous_streams::pair().await;
        let panics = async move {
            near.write_all(b"half").await.unwrap();
            panic!("a fault planted by the test");
        };
        tokio::spawn(panics).await.unwrap_err();
        far.read_to_end(&mut Vec::new()).await.unwrap_err();
    });
}
