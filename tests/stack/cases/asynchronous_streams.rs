//! The async byte stream, with its own kind and with the blocking one.

use std::io::{ErrorKind, Read, Write};

use ibcm::tokio::{Connection, Stream};
use ibcm_tests::{options, pattern, soft};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::join;
use tokio::task::spawn_blocking;

use crate::cases::asynchronous::{listen, run};

/// Several windows of credit.
const LENGTH: usize = 3 << 20;

pub async fn pair() -> (Stream, Stream) {
    let (stack, options) = (soft(), options());
    let (listener, address) = listen(&soft(), &options).await;
    let ends = join!(Stream::connect(&stack, address, &options), listener.accept_stream());
    (ends.0.unwrap(), ends.1.unwrap())
}

#[test]
fn an_async_client_has_its_bytes_echoed_by_a_blocking_server() {
    let listener = ibcm_tests::listen(&soft(), &options());
    let address = listener.addresses()[0];
    run(async {
        let server = spawn_blocking(move || {
            let stream = listener.accept_stream().unwrap();
            std::io::copy(&mut &stream, &mut &stream).unwrap();
            stream.finish()
        });
        let stream = Stream::connect(&soft(), address, &options()).await.unwrap();
        let ((mut reader, mut writer), mut echo) = (tokio::io::split(stream), Vec::new());
        let write = async {
            writer.write_all(&pattern(LENGTH)).await?;
            writer.shutdown().await
        };
        tokio::try_join!(write, reader.read_to_end(&mut echo)).unwrap();
        assert!(echo == pattern(LENGTH));
        server.await.unwrap().unwrap();
    });
}

#[test]
fn an_async_server_answers_a_blocking_client_and_refuses_one_that_is_no_stream() {
    run(async {
        let (listener, address) = listen(&soft(), &options()).await;
        let client = async {
            let refused = Connection::connect_with(&soft(), address, &options()).await;
            assert_eq!(refused.unwrap_err().kind(), ibcm::ErrorKind::Rejected);
            let talk = spawn_blocking(move || {
                let mut stream = soft().connect_stream(address, &options()).unwrap();
                stream.write_all(b"question").unwrap();
                stream.shutdown_write().unwrap();
                let mut answer = Vec::new();
                stream.read_to_end(&mut answer).unwrap();
                answer
            });
            talk.await.unwrap()
        };
        let server = async {
            let (mut stream, mut question) = (listener.accept_stream().await.unwrap(), Vec::new());
            stream.read_to_end(&mut question).await.unwrap();
            assert_eq!(question, b"question");
            stream.write_all(&pattern(LENGTH)).await.unwrap();
            stream.finish().await.unwrap();
        };
        assert!(join!(client, server).0 == pattern(LENGTH));
    });
}

#[test]
fn a_dropped_stream_delivers_what_was_written_and_then_end_of_file() {
    run(async {
        let ((mut client, mut server), mut read) = (pair().await, Vec::new());
        client.write_all(&pattern(200_000)).await.unwrap();
        drop(client);
        server.read_to_end(&mut read).await.unwrap();
        assert!(read == pattern(200_000));
    });
}

#[test]
fn an_aborted_stream_is_an_error_and_not_end_of_file() {
    run(async {
        let (mut client, mut server) = pair().await;
        client.write_all(b"part").await.unwrap();
        client.flush().await.unwrap();
        client.abort();
        let mut read = Vec::new();
        let error = server.read_to_end(&mut read).await.unwrap_err();
        assert_eq!((&read[..], error.kind()), (&b"part"[..], ErrorKind::ConnectionReset));
    });
}

#[test]
fn a_close_has_sent_its_dreq_when_it_returns() {
    run(async {
        let (stack, options) = (soft(), options());
        let (listener, address) = listen(&soft(), &options).await;
        let ends = join!(Stream::connect(&stack, address, &options), listener.accept_stream());
        let (mut client, before) = (ends.0.unwrap(), stack.counters().mads.sent);
        client.close().await.unwrap();
        assert!(stack.counters().mads.sent > before);
    });
}

#[test]
fn a_close_goes_on_without_its_future() {
    run(async {
        let (mut client, mut server) = pair().await;
        ibcm_tests::cancel::cut(client.close(), 0, false).await;
        // The client reads none of this, so only its disconnect can end the wait.
        let error = server.write_all(&pattern(LENGTH)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    });
}
