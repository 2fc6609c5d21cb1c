//! Many peers that together overrun one device's receive buffer.

use std::io::{Read, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Barrier, mpsc};
use std::thread;

use ibcm::{Devices, SoftConfig, Stack, Stream};
use ibcm_tests::{TIMEOUT, both, connect, listen, options, pattern};

const DEVICES: usize = 8;
const STREAMS: usize = 64;
const BLOCK: usize = 128 * 1024;
const LEAST_BLOCKS: usize = 8;
const LATE_CONNECTS: usize = 10;

/// A stack whose socket has the largest receive buffer that Linux grants by default.
fn cramped() -> Stack {
    let device = Devices::Soft(SoftConfig::loopback().receive_buffer(425_984));
    ibcm_tests::of_this_suite(ibcm_tests::builder().devices(device).open().unwrap())
}

/// No two streams, and no two blocks in a row, are alike.
fn block(data: &[u8], stream: usize, index: usize) -> &[u8] {
    &data[stream + index % 16 * STREAMS..][..BLOCK]
}

/// Checks every byte up to the end of the stream, and counts the blocks.
fn verify(stream: &Stream, number: usize, data: &[u8], on_first: impl Fn()) -> usize {
    let mut arrived = Vec::with_capacity(BLOCK);
    let is_next = |&index: &usize| {
        arrived.clear();
        if stream.take(BLOCK as u64).read_to_end(&mut arrived).unwrap() == 0 {
            return false;
        }
        assert!(arrived == block(data, number, index), "block {index} of stream {number}");
        if index == 0 {
            on_first();
        }
        true
    };
    (0..).take_while(is_next).count()
}

/// Ends the streams however the test ends.
struct Stopper<'a>(&'a AtomicBool);

impl Drop for Stopper<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn a_crowd_of_streams_arrives_whole_and_new_connects_lose_no_message() {
    let (server, clients) = (cramped(), [(); DEVICES].map(|()| cramped()));
    // A loaded machine must not look like a dead peer.
    let options = options().ack_timeout(TIMEOUT / 8);
    let listener = listen(&server, &options);
    let open = |number: usize| {
        both(
            || clients[number % DEVICES].connect_stream(listener.addresses()[0], &options).unwrap(),
            || listener.accept_stream().unwrap(),
        )
    };
    let streams: Vec<_> = (0..STREAMS).map(open).collect();
    let (data, start, stop) = (pattern(2 * BLOCK), Barrier::new(STREAMS), AtomicBool::new(false));
    let (data, start, stop) = (&data, &start, &stop);
    let (flowing, first_blocks) = mpsc::channel();

    thread::scope(|scope| {
        let _stopper = Stopper(stop);
        for (number, (mut writer, reader)) in streams.into_iter().enumerate() {
            let write = move || {
                start.wait();
                let indices =
                    (0..).take_while(|&index| index < LEAST_BLOCKS || !stop.load(Relaxed));
                let written = indices.map(|index| writer.write_all(block(data, number, index)));
                let count = written.map(Result::unwrap).count();
                writer.finish().unwrap();
                count
            };
            let flowing = flowing.clone();
            let read = move || verify(&reader, number, data, || flowing.send(()).unwrap());
            scope.spawn(move || {
                let (written, read) = both(write, read);
                assert_eq!(written, read, "stream {number}");
            });
        }
        (0..STREAMS).for_each(|_| first_blocks.recv_timeout(TIMEOUT).unwrap());

        // Nothing is resent in time, so one lost message fails the test.
        let (newcomer, once) =
            (cramped(), options.clone().resend_interval(TIMEOUT).early_resends(false));
        for _ in 0..LATE_CONNECTS {
            connect(&newcomer, &listener, &once);
        }
    });
}
