//! Floods a listener with REQs from soft devices on loopback. No sender completes its handshake.
//!
//! `tests/stack/cases/flooding.rs` and the benchmark `flood` use it.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use ibcm::mad::cm::{CmMad, Message};
use ibcm::mad::port::{Direction, Envelope, MadPort, TappedPort};
use ibcm::mad::{CommId, Guid, Qpn};
use ibcm::{Connection, Listener, Stack};

use crate::{TIMEOUT, both, connect, options, soft};

/// How many REQs are sent at once. They must fit in the receiving socket's buffer.
const BURST: usize = 64;

/// A device, and a real request that it once sent.
struct Source {
    _stack: Stack,
    port: Arc<dyn MadPort>,
    request: Envelope,
}

impl Source {
    fn new(listener: &Listener) -> Self {
        let (sender, sent) = mpsc::channel();
        let builder = Stack::builder().devices("soft".parse().unwrap()).wrap_ports(move |port| {
            let (sender, inner) = (sender.clone(), port.clone());
            Arc::new(TappedPort::new(port, move |direction, mad: &Envelope| {
                if direction == Direction::Sent {
                    sender.send((inner.clone(), mad.clone())).ok();
                }
            }))
        });
        let stack = builder.open().unwrap();
        connect(&stack, listener, &options()).0.close().unwrap();
        let (port, request) = sent.recv().unwrap();
        Self { _stack: stack, port, request }
    }

    /// Sends a copy of the REQ, with a node GUID, comm ID and QPN that are made from `number`.
    fn send(&self, number: u32) {
        let mut mad = CmMad::parse(&self.request.bytes).unwrap();
        let Message::Request(request) = &mut mad.message else {
            panic!("a client starts with REQ")
        };
        (request.node_guid, request.sender) = (Guid(number.into()), CommId(number));
        request.qpn = Qpn(2 + number % 0xff_0000);
        self.port.send(&Envelope { peer: self.request.peer, bytes: mad.encode() }).unwrap();
    }
}

/// The devices that flood one listener.
pub struct Flood(Vec<Source>);

impl Flood {
    /// Opens `sources` devices. Each connects to the listener once, to get a REQ that it can copy.
    pub fn new(listener: &Listener, sources: usize) -> Self {
        Self((0..sources).map(|_| Source::new(listener)).collect())
    }

    /// Sends REQs until `target` has received `count` more MADs. Those that the kernel drops do not
    /// count.
    pub fn run(&self, target: &Stack, count: u64, mut between_bursts: impl FnMut()) {
        let received = || target.counters().mads.received;
        let (goal, mut requests) = (received() + count, self.0.iter().cycle().zip(1..));
        let mut progress = Instant::now();
        while received() < goal {
            let (before, start) = (received(), Instant::now());
            requests.by_ref().take(BURST).for_each(|(source, number)| source.send(number));
            while received() < before + BURST as u64 && start.elapsed().as_millis() < 100 {
                thread::sleep(Duration::from_micros(100));
            }
            if received() > before {
                progress = Instant::now();
            }
            assert!(progress.elapsed() < TIMEOUT, "the listener's stack has stopped");
            between_bursts();
        }
    }
}

/// Connects a new client, while the server refuses what a flood has left in its backlog.
pub fn connect_after_flood(listener: &Listener) -> (Connection, Connection) {
    const PASSWORD: &[u8] = b"real";
    let accept = || loop {
        let request = listener.next_request_timeout(TIMEOUT).unwrap();
        if request.private_data().starts_with(PASSWORD) {
            break request.accept().unwrap();
        }
    };
    let options = options().private_data(PASSWORD);
    both(|| soft().connect_with(listener.addresses()[0], &options).unwrap(), accept)
}
