//! What lets the byte stream stand in for a `TcpStream`.

use std::convert::Infallible;
use std::io::{ErrorKind, IoSlice, Read, Write};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::{Request, Response, client, server, service};
use hyper_util::rt::TokioIo;
use ibcm::Stream;
use ibcm::testing::Network;
use ibcm_tests::{both, listen, nodes, options, pattern, soft};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use crate::cases::asynchronous::{self, run};
use crate::cases::asynchronous_streams::pair as async_pair;

const MOMENT: Duration = Duration::from_millis(30);

fn pair() -> (Stream, Stream) {
    let listener = listen(&soft(), &options());
    let connect = || soft().connect_stream(listener.addresses()[0], &options()).unwrap();
    both(connect, || listener.accept_stream().unwrap())
}

#[test]
fn hyper_speaks_http_1_over_it() {
    run(reverse_over_http(&[0, 5, 2 << 20, 70_000, 1]));
}

/// The client's close races with the server's flush and shutdown.
#[test]
fn hyper_reports_no_error_for_a_client_that_closes_after_its_response() {
    (0..50).for_each(|_| run(reverse_over_http(&[1])));
}

async fn reverse_over_http(lengths: &[usize]) {
    let (near, far) = async_pair().await;
    let reverse = service::service_fn(|request: Request<Incoming>| async {
        let body = request.into_body().collect().await.unwrap().to_bytes();
        Ok::<_, Infallible>(Response::new(Full::new(Bytes::from_iter(body.iter().rev().copied()))))
    });
    let server = tokio::spawn(
        server::conn::http1::Builder::new().serve_connection(TokioIo::new(far), reverse),
    );
    let (mut requests, connection) =
        client::conn::http1::handshake(TokioIo::new(near)).await.unwrap();
    let client = tokio::spawn(connection);
    for &length in lengths {
        let request = Request::post("/").body(Full::new(Bytes::from(pattern(length)))).unwrap();
        requests.ready().await.unwrap();
        let response = requests.send_request(request).await.unwrap();
        assert_eq!(response.status(), 200);
        let body = response.into_body().collect().await.unwrap().to_bytes();
        assert!(body.iter().rev().eq(&pattern(length)));
    }
    drop(requests);
    client.await.unwrap().unwrap();
    server.await.unwrap().unwrap();
}

#[test]
fn it_carries_the_programs_private_data_both_ways_and_refuses_too_much() {
    let listener = listen(&soft(), &options().private_data(&[2; 182]));
    let connect = |length| {
        soft().connect_stream(listener.addresses()[0], &options().private_data(&vec![1; length]))
    };
    assert!(connect(43).unwrap_err().to_string().contains("a stream carries 42"));
    let (near, far) = both(
        || connect(42).unwrap(),
        || {
            let request = listener.next_request().unwrap();
            assert_eq!(request.stream_private_data(), Some(&[1; 42][..]));
            request.accept_stream().unwrap()
        },
    );
    assert_eq!((near.private_data(), far.private_data()), (&[2; 182][..], &[1; 42][..]));

    run(async {
        let (listener, to) = asynchronous::listen(&soft(), &options().private_data(b"reply")).await;
        let (stack, options) = (soft(), options().private_data(b"token"));
        let (near, far) = tokio::join!(
            ibcm::tokio::Stream::connect(&stack, to, &options),
            listener.accept_stream()
        );
        assert!(near.unwrap().private_data().starts_with(b"reply\0"));
        assert!(far.unwrap().private_data().starts_with(b"token\0"));
    });
}

#[test]
fn blocking_halves_peek_gather_and_end_on_their_own() {
    let ((mut reader, mut writer), (mut far_reader, mut far_writer)) = {
        let (near, far) = pair();
        (near.into_split(), far.into_split())
    };
    let parts = [IoSlice::new(b"one "), IoSlice::new(b""), IoSlice::new(b"two")];
    assert_eq!(writer.write_vectored(&parts).unwrap(), 7);
    drop(writer);
    let (mut peeked, mut all) = ([0; 3], Vec::new());
    assert_eq!((far_reader.peek(&mut peeked).unwrap(), &peeked), (3, b"one"));
    far_reader.read_to_end(&mut all).unwrap();
    far_writer.write_all(b", three").unwrap();
    drop(far_writer);
    reader.read_to_end(&mut all).unwrap();
    assert_eq!(all, b"one two, three");
}

#[test]
fn async_halves_peek_gather_and_end_on_their_own() {
    run(async {
        let (near, mut far) = async_pair().await;
        let (mut reader, mut writer) = near.into_split();
        let parts = [IoSlice::new(b"one "), IoSlice::new(b""), IoSlice::new(b"two")];
        tokio::spawn(async move { assert_eq!(writer.write_vectored(&parts).await.unwrap(), 7) })
            .await
            .unwrap();
        let (mut peeked, mut all) = ([0; 3], Vec::new());
        assert_eq!((far.peek(&mut peeked).await.unwrap(), &peeked), (3, b"one"));
        far.read_to_end(&mut all).await.unwrap();
        far.write_all(b", three").await.unwrap();
        drop(far);
        reader.read_to_end(&mut all).await.unwrap();
        assert_eq!(all, b"one two, three");
    });
}

#[test]
fn a_timeout_of_one_direction_spares_the_other_and_the_stream() {
    let (mut near, mut far) = pair();
    near.set_read_timeout(Some(MOMENT)).unwrap();
    assert_eq!(near.read(&mut [0]).unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(near.try_read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(near.write_timeout().unwrap(), None);
    // This write fits in the memory that the stream already has.
    assert_eq!(near.try_write(&[0; 8192]).unwrap(), 8192);
    near.set_write_timeout(Some(MOMENT)).unwrap();
    assert_eq!(near.write_all(&vec![0; 4 << 20]).unwrap_err().kind(), ErrorKind::TimedOut);
    near.set_read_timeout(None).unwrap();
    far.write_all(b"x").unwrap();
    assert_eq!(near.read(&mut [0]).unwrap(), 1);

    run(async {
        let (mut near, mut far) = async_pair().await;
        near.set_read_timeout(Some(MOMENT));
        assert_eq!(near.read_u8().await.unwrap_err().kind(), ErrorKind::TimedOut);
        timeout(4 * MOMENT, near.write_all(&vec![0; 4 << 20])).await.unwrap_err();
        near.set_write_timeout(Some(MOMENT));
        assert_eq!(
            near.write_all(&vec![0; 4 << 20]).await.unwrap_err().kind(),
            ErrorKind::TimedOut
        );
        near.set_read_timeout(None);
        far.write_u8(7).await.unwrap();
        assert_eq!(near.read_u8().await.unwrap(), 7);
    });
}

#[test]
fn a_flush_waits_for_the_peers_device_unless_it_is_told_not_to() {
    let network = Network::new(1);
    let [client, server] = nodes(&network);
    run(async {
        let (listener, to) = asynchronous::listen(&server.stack(), &options()).await;
        let (stack, options) = (client.stack(), options());
        let (near, far) = tokio::join!(
            ibcm::tokio::Stream::connect(&stack, to, &options),
            listener.accept_stream()
        );
        let (mut near, mut far) = (near.unwrap(), far.unwrap());
        server.pause();
        near.write_u8(7).await.unwrap();
        timeout(MOMENT, near.flush()).await.unwrap_err();
        near.set_flush_waits(false);
        near.flush().await.unwrap();
        server.resume();
        assert_eq!(far.read_u8().await.unwrap(), 7);
    });
}

#[test]
fn a_shutdown_after_the_peer_has_closed_succeeds_unless_either_end_aborted() {
    let (near, far) = pair();
    far.close().unwrap();
    near.wait_all_read().unwrap_err();
    near.shutdown_write().and(near.close()).unwrap();

    let (near, far) = pair();
    far.abort();
    near.wait_all_read().unwrap_err();
    near.shutdown_write().unwrap_err();

    let (near, far) = pair();
    far.shutdown_write().unwrap();
    near.abort();
    near.shutdown_write().unwrap_err();

    run(async {
        let (mut near, mut far) = async_pair().await;
        far.close().await.unwrap();
        near.finish().await.unwrap_err();
        near.shutdown().await.unwrap();
        near.close().await.unwrap();
    });
}
