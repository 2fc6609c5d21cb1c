//! Connects to absent hosts hold up nothing else.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, TryRecvError};
use std::thread;
use std::time::Duration;

use ibcm::cm::EventKind;
use ibcm::{ErrorKind, Stack};
use ibcm_tests::{TIMEOUT, options};
use rustix::io::Errno;

use crate::harness::{Device, LINUX, RXE, SOFT, eventually};
use crate::rping;

const SIZE: usize = 8000;

/// Returns whether a live connect and two more pings were done before any absent host failed.
fn outrun_absent_hosts(stack: &Stack, pings: &AtomicUsize) -> bool {
    let (_server, live) = rping::server(LINUX.v4, SIZE);
    let channel = stack.event_channel();
    let start = |host| {
        let id = channel.create_id().unwrap();
        id.resolve_address(SocketAddr::from(([192, 0, 2, host], 7174)), TIMEOUT).unwrap();
        (id.key(), id)
    };
    let mut pending: HashMap<_, _> = (30..230).map(start).collect();

    let before = pings.load(Relaxed);
    let connection = stack.connect_with(live, &options()).unwrap();
    rping::ping(&connection, SIZE);
    eventually("the transfer goes on", || pings.load(Relaxed) >= before + 2);
    let mut early = channel.next_event_timeout(Duration::ZERO).unwrap();
    let outran = early.is_none();

    // Failed IDs are kept, because dropping one would withdraw any second event for it.
    let mut failed = Vec::new();
    while !pending.is_empty() {
        let event = early.take().or_else(|| channel.next_event_timeout(TIMEOUT).unwrap()).unwrap();
        failed.push(pending.remove(&event.id).expect("each ID has one event"));
        let EventKind::AddressError(error) = event.kind else { panic!("{event:?}") };
        assert_eq!(error.kind(), ErrorKind::HostAbsent, "{error}");
        assert_eq!(error.errno(), Errno::TIMEDOUT.raw_os_error());
    }
    connection.close().unwrap();
    assert!(channel.next_event_timeout(Duration::ZERO).unwrap().is_none());
    outran
}

fn live_work_goes_on(device: Device) {
    let stack = Stack::on(device.name).unwrap();
    let (_server, address) = rping::server(LINUX.v4, SIZE);
    let transfer = stack.connect_with(address, &options()).unwrap();
    let pings = &AtomicUsize::new(0);
    thread::scope(|scope| {
        let (_until_the_end, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            while ended.try_recv() == Err(TryRecvError::Empty) {
                rping::ping(&transfer, SIZE);
                pings.fetch_add(1, Relaxed);
            }
        });
        // The kernel waits 3 s for an absent host. A busy machine may be slower than that once, but
        // a blocked stack always is.
        let outran = (0..8).any(|_| outrun_absent_hosts(&stack, pings));
        assert!(outran, "live work waited for absent hosts");
    });
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn two_hundred_hold_up_nothing_on_rxe() {
    RXE.node.enter(|| live_work_goes_on(RXE));
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn two_hundred_hold_up_nothing_on_soft() {
    SOFT.node.enter(|| live_work_goes_on(SOFT));
}
