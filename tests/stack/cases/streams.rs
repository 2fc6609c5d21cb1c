//! The byte stream: flow control, half-close, and ends that are not mistaken for success.

use std::io::{self, Read, Write};
use std::time::Duration;

use ibcm::{Devices, ErrorKind, SoftConfig, Stack, Stream};
use ibcm_tests::{both, listen, options, pattern, soft};

fn streams(client: &Stack, server: &Stack) -> (Stream, Stream) {
    let listener = listen(server, &options());
    both(
        || client.connect_stream(listener.addresses()[0], &options()).unwrap(),
        || listener.accept_stream().unwrap(),
    )
}

fn read_all(mut stream: &Stream) -> io::Result<Vec<u8>> {
    let mut all = Vec::new();
    stream.read_to_end(&mut all).map(|_| all)
}

#[test]
fn both_directions_arrive_whole_at_once_with_packets_lost() {
    let lossy = |seed| {
        let device = Devices::Soft(SoftConfig::loopback().loss(0.02, seed));
        ibcm_tests::of_this_suite(ibcm_tests::builder().devices(device).open().unwrap())
    };
    let (client, server) = streams(&lossy(1), &lossy(2));
    let data = pattern(3_000_001);
    let exchange = |stream: Stream| {
        let write = || (&stream).write_all(&data).map(|()| stream.finish());
        let (written, read) = both(write, || read_all(&stream));
        written.unwrap().unwrap();
        assert!(read.unwrap() == data);
    };
    both(|| exchange(client), || exchange(server));
}

#[test]
fn reading_goes_on_after_the_writing_half_is_shut_down() {
    let (mut client, mut server) = streams(&soft(), &soft());
    client.write_all(b"question").unwrap();
    client.shutdown_write().unwrap();
    assert!(client.write(b"more").is_err());
    assert_eq!(read_all(&server).unwrap(), b"question");
    server.write_all(b"answer").unwrap();
    drop(server);
    assert_eq!(read_all(&client).unwrap(), b"answer");
}

#[test]
fn a_writer_waits_for_a_reader_that_pauses_and_nothing_is_lost() {
    let (mut client, server) = streams(&soft(), &soft());
    server.set_timeout(Duration::ZERO);
    assert_eq!((&server).read(&mut [0]).unwrap_err().kind(), io::ErrorKind::TimedOut);
    server.set_timeout(Duration::MAX);

    let (data, mut written) = (pattern(2_000_000), 0);
    client.set_timeout(Duration::from_millis(50));
    while let Ok(count @ 1..) = client.write(&data[written..]) {
        written += count;
    }
    assert!(written <= 512 * 1024);
    client.set_timeout(Duration::MAX);
    let rest = &data[written..];
    let (read, ()) = both(|| read_all(&server), move || client.write_all(rest).unwrap());
    assert!(read.unwrap() == data);
}

#[test]
fn an_aborted_stream_is_an_error_and_no_end_of_file() {
    let (mut client, server) = streams(&soft(), &soft());
    client.write_all(b"part").unwrap();
    client.flush().unwrap();
    client.abort();
    assert_eq!(read_all(&server).unwrap_err().kind(), io::ErrorKind::ConnectionReset);
}

#[test]
fn finish_fails_if_the_peer_leaves_without_reading() {
    let (mut client, server) = streams(&soft(), &soft());
    client.write_all(b"unread").unwrap();
    drop(server);
    assert_eq!(client.finish().unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn other_protocols_are_told_apart_at_the_handshake() {
    let (stack, listener) = (soft(), listen(&soft(), &options()));
    let address = listener.addresses()[0];
    let (client, _server) =
        both(|| stack.connect_stream(address, &options()), || listener.accept().unwrap());
    assert_eq!(client.unwrap_err().kind(), ErrorKind::Protocol);

    let (client, server) = both(
        || stack.connect_with(address, &options()),
        || listener.next_request().unwrap().accept_stream(),
    );
    assert_eq!(client.unwrap_err().kind(), ErrorKind::Rejected);
    assert_eq!(server.unwrap_err().kind(), ErrorKind::Protocol);
}

#[test]
fn both_ends_may_finish_without_reading_end_of_file() {
    let (client, server) = streams(&soft(), &soft());
    let talk = |mut stream: Stream| {
        stream.write_all(b"last").unwrap();
        stream.read_exact(&mut [0; 4]).unwrap();
        stream.finish().unwrap();
    };
    both(|| talk(client), || talk(server));
}
