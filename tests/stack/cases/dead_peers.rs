//! A connection notices a dead peer or a failed queue pair, even when nobody is using it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use ibcm::datapath::{CompletionQueue, Kind, QueuePair, WcStatus};
use ibcm::mad::port::{Envelope, MadPort};
use ibcm::testing::{Network, Node};
use ibcm::{Access, Connection, ErrorKind, Options, QueueSizes, Queues, Remote, Stack};
use ibcm_tests::{TIMEOUT, both, builder, connect, eventually, listen, options, pair, soft};

const RTU: u8 = 0x14;
const DREQ: u8 = 0x15;
const OFTEN: Duration = Duration::from_millis(10);

/// Sends a MAD only if the rule allows the low byte of its attribute ID. The rule is called with 0
/// for each MAD that arrives.
struct Sieve<F>(Arc<dyn MadPort>, Arc<F>);

impl<F: Fn(u8) -> bool + Send + Sync> MadPort for Sieve<F> {
    fn send(&self, mad: &Envelope) -> io::Result<()> {
        if self.1(mad.bytes[17]) { self.0.send(mad) } else { Ok(()) }
    }

    fn receive(&self) -> io::Result<Option<Envelope>> {
        Ok(self.0.receive()?.filter(|_| self.1(0)))
    }
}

impl<F> AsFd for Sieve<F> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn sieved(allows: impl Fn(u8) -> bool + Send + Sync + 'static) -> Stack {
    let (builder, allows) = (builder().devices("soft".parse().unwrap()), Arc::new(allows));
    builder.wrap_ports(move |port| Arc::new(Sieve(port, allows.clone()))).open().unwrap()
}

fn queued(client: &Stack, server: &Stack, options: &Options) -> [Connection<Queues<u32>>; 2] {
    let (listener, sizes) = (listen(server, options), QueueSizes::default().sends(4));
    let route = client.route(listener.addresses()[0], options).unwrap();
    let accept = || listener.next_request()?.prepare(&sizes)?.accept_unconfirmed();
    both(|| route.prepare(&sizes).unwrap().connect().unwrap(), || accept().unwrap()).into()
}

#[test]
fn an_idle_connection_of_any_kind_reports_a_dead_peer_only_with_keepalive() {
    let network = Network::new(1);
    let [near, far] = ibcm_tests::nodes(&network);
    let quiet = options().ack_timeout(Duration::from_millis(100)).no_keepalive();
    let probing = quiet.clone().keepalive(OFTEN);
    let (unaware, _kept) = network.connect(&near, &far, &quiet).unwrap();
    let (client, _kept) = network.connect(&near, &far, &probing).unwrap();
    let (_kept, server) = network.connect(&far, &near, &probing).unwrap();
    let [own_buffers, _kept] = queued(&near.stack(), &far.stack(), &probing);
    server.wait_confirmed().unwrap();
    far.kill();
    for end in [client.wait_ended(TIMEOUT), server.wait_ended(TIMEOUT)] {
        assert_eq!(end.unwrap_err().failure(), Some(WcStatus::RetriesExceeded));
    }
    let cause = own_buffers.wait_ended(TIMEOUT).unwrap_err();
    assert_eq!(cause.failure(), Some(WcStatus::RetriesExceeded));
    assert_eq!(client.recv().unwrap_err().failure(), Some(WcStatus::RetriesExceeded));
    assert!(unaware.is_open());
}

#[test]
fn a_default_connection_notices_a_dead_peer() {
    let network = Network::new(1);
    let [near, far] = ibcm_tests::nodes(&network);
    let (client, _kept) = network.connect(&near, &far, &options()).unwrap();
    far.kill();
    let cause = client.recv_timeout(TIMEOUT).unwrap_err();
    assert_eq!(cause.failure(), Some(WcStatus::RetriesExceeded), "{cause}");
}

/// The server's end of a connection whose client has died.
fn adopted(options: Options) -> (Connection<()>, QueuePair<()>, CompletionQueue<()>) {
    let [client, server]: [Node; 2] = ibcm_tests::nodes(&Network::new(1));
    let options = options.ack_timeout(Duration::from_millis(100));
    let (listener, stack) = (listen(&server.stack(), &options), client.stack());
    let accept = || {
        let request = listener.next_request().unwrap();
        let domain = request.domain().clone();
        let mut completions = CompletionQueue::new(domain.device(), 256).unwrap();
        let queue_pair = QueuePair::new(&domain, &mut completions, &QueueSizes::default()).unwrap();
        (request.adopt(queue_pair.control()).unwrap().accept().unwrap(), queue_pair, completions)
    };
    let (ours, _kept) = both(accept, || stack.connect_with(listener.addresses()[0], &options));
    ours.0.wait_confirmed().unwrap();
    client.kill();
    ours
}

#[test]
fn an_adopted_queue_pair_is_probed_and_its_owner_sees_nothing_of_that() {
    let (connection, _queue_pair, mut completions) = adopted(options().keepalive(OFTEN));
    let cause = connection.wait_ended(TIMEOUT).unwrap_err();
    assert_eq!(cause.failure(), Some(WcStatus::RetriesExceeded), "{cause}");
    assert!(completions.poll().next().is_none());
}

#[test]
fn the_failed_request_of_an_adopted_queue_pair_ends_its_connection() {
    let (connection, mut queue_pair, mut completions) = adopted(options().no_keepalive());
    queue_pair.batch().send((), ()).unwrap();
    completions.wait(TIMEOUT).unwrap();
    assert_eq!(completions.poll().next().unwrap().status, Err(WcStatus::RetriesExceeded));
    let cause = connection.wait_ended(TIMEOUT).unwrap_err();
    assert_eq!(cause.failure(), Some(WcStatus::RetriesExceeded), "{cause}");
}

#[test]
fn a_probe_that_the_owner_has_fetched_but_not_reached_stops_no_later_one() {
    let network = Network::new(1);
    let [near, far] = ibcm_tests::nodes(&network);
    let options = options().ack_timeout(Duration::from_millis(100)).keepalive(40 * OFTEN);
    let [mut ours, mut theirs] = queued(&near.stack(), &far.stack(), &options);
    ours.post_recv((), 1).unwrap();
    theirs.batch().send((), 2).unwrap();
    std::thread::sleep(60 * OFTEN);
    assert_eq!(ours.next_completion(TIMEOUT).unwrap().tag, 1);
    far.kill();
    assert_eq!(ours.wait_ended(TIMEOUT).unwrap_err().failure(), Some(WcStatus::RetriesExceeded));
}

#[test]
fn probes_take_no_slot_of_the_owner_and_neither_lose_nor_reorder_its_completions() {
    let [mut client, mut server] = queued(&soft(), &soft(), &options().keepalive(OFTEN));
    let pool = server.domain().pool(4, 8).unwrap();
    let outgoing = client.domain().pool(4, 8).unwrap();
    for round in 0..12 {
        let tags = round * 4..round * 4 + 4;
        tags.clone().for_each(|tag| server.post_recv(pool.take().unwrap(), tag).unwrap());
        let mut batch = client.batch();
        tags.clone().for_each(|tag| _ = batch.send(outgoing.take().unwrap(), tag).unwrap());
        batch.submit().unwrap();
        // The sleep lets the stack, in most rounds, fetch the completions from the device first.
        std::thread::sleep(OFTEN * (round % 4));
        for (end, kind) in [(&mut client, Kind::Send), (&mut server, Kind::Receive)] {
            for tag in tags.clone() {
                let done = end.next_completion(TIMEOUT).unwrap();
                assert_eq!((done.tag, done.kind, done.status), (tag, kind, Ok(())));
            }
            assert!(end.poll().next().is_none());
        }
    }
    assert!(client.is_open() && server.is_open());
}

#[test]
fn a_failed_request_that_is_merely_polled_ends_the_connection_and_the_peer_is_told() {
    let [mut client, server] = queued(&soft(), &soft(), &options().rnr_retry_count(0));
    let buffer = client.domain().buffer(8).unwrap();
    client.batch().send(buffer, 0).unwrap();
    while client.poll().next().is_none() {
        std::thread::yield_now();
    }
    assert_eq!(client.failure().unwrap().failure(), Some(WcStatus::RnrRetriesExceeded));
    server.wait_ended(TIMEOUT).unwrap();
    assert!(client.wait_closed(TIMEOUT) && server.wait_closed(TIMEOUT));
}

#[test]
fn an_error_that_only_the_device_reports_ends_an_idle_connection_with_its_cause() {
    let [mut client, server] = queued(&soft(), &soft(), &options());
    let readable = server.domain().expose(8, Access::REMOTE_READ).unwrap();
    let buffer = client.domain().buffer(8).unwrap();
    client.batch().write(buffer, readable.remote(), 0).unwrap();
    let cause = server.wait_ended(TIMEOUT).unwrap_err();
    assert!(cause.to_string().contains("memory that it has no right to"), "{cause}");
    assert!(client.wait_closed(TIMEOUT) && server.wait_closed(TIMEOUT));
    assert_eq!(server.failure().unwrap().kind(), ErrorKind::Transfer);
    assert_eq!(client.next_completion(TIMEOUT).unwrap().status, Err(WcStatus::RemoteAccess));
}

#[test]
fn a_waiting_receiver_learns_the_cause_and_not_the_flush() {
    let (client, server) = pair();
    let (_, cause) = both(
        || client.write(Remote::new(4096, 7, 8), &[0; 8]).unwrap_err(),
        || server.recv().unwrap_err(),
    );
    assert!(cause.to_string().contains("memory that it has no right to"), "{cause}");
}

#[test]
fn a_dreq_waits_for_the_nak_that_tells_the_cause_even_if_the_stack_goes_too() {
    let listener = listen(&soft(), &options());
    let route = soft().route(listener.addresses()[0], &options()).unwrap();
    let pending = route.prepare::<()>(&QueueSizes::default()).unwrap();
    let (mut near, far) = both(|| pending.connect().unwrap(), || listener.accept().unwrap());
    drop(listener);
    let (too_long, start) = (near.domain().buffer(5000).unwrap(), std::time::Instant::now());
    let until_dreq = || {
        near.batch().send(too_long, ()).unwrap();
        assert!(near.wait_closed(TIMEOUT));
        start.elapsed()
    };
    let (waited, received) = both(until_dreq, move || far.recv());
    // Only a lower bound is checked, because a slow machine makes the wait longer.
    assert!(waited >= Duration::from_millis(200), "{waited:?}");
    assert_eq!(received.unwrap_err().kind(), ErrorKind::Transfer);
    let status = near.next_completion(TIMEOUT).unwrap().status;
    assert_eq!(status, Err(WcStatus::RemoteInvalidRequest));
}

#[test]
fn an_orderly_end_is_no_failure() {
    let (client, server) = pair();
    assert_eq!(server.wait_ended(Duration::ZERO).unwrap_err().kind(), ErrorKind::TimedOut);
    client.close().unwrap();
    server.wait_ended(TIMEOUT).unwrap();
    assert!(server.failure().is_none());
}

#[test]
fn a_polled_receive_establishes_a_connection_whose_rtu_is_lost() {
    let server_stack = soft();
    let [mut client, mut server] = queued(&sieved(|kind| kind != RTU), &server_stack, &options());
    server.post_recv(server.domain().buffer(8).unwrap(), 1).unwrap();
    let buffer = client.domain().buffer(8).unwrap();
    client.batch().send(buffer, 2).unwrap();
    while server.poll().next().is_none() {
        std::thread::yield_now();
    }
    server.wait_confirmed().unwrap();
    server.close().unwrap();
    client.wait_ended(TIMEOUT).unwrap();
}

#[test]
fn the_devices_comm_est_establishes_a_connection_whose_rtu_is_lost() {
    let [_client, server] = queued(&sieved(|kind| kind != RTU), &soft(), &options());
    ibcm::testing::report_incident(&server, ibcm::datapath::AsyncEvent::FirstPacket);
    server.wait_confirmed().unwrap();
    assert!(server.is_open());
}

#[test]
fn a_graceful_shutdown_ends_when_the_receiving_thread_dies() {
    let has_sent_dreq = AtomicBool::new(false);
    let builder = builder().devices("soft".parse().unwrap());
    let rule = Arc::new(move |kind| {
        has_sent_dreq.fetch_or(kind == DREQ, Relaxed);
        assert!(kind != 0 || !has_sent_dreq.load(Relaxed), "the DREP kills its receiver");
        true
    });
    let stack = builder.wrap_ports(move |port| Arc::new(Sieve(port, rule.clone()))).open().unwrap();
    let _ends = connect(&stack, &listen(&soft(), &options()), &options());
    assert!(!stack.shut_down_gracefully(Duration::MAX));
}

#[test]
fn a_graceful_shutdown_resends_until_its_dreq_is_answered() {
    let sent = AtomicU32::new(0);
    let stack = sieved(move |kind| kind != DREQ || sent.fetch_add(1, Relaxed) >= 2);
    let brisk = options().resend_interval(Duration::from_millis(200));
    let (client, server) = connect(&stack, &listen(&soft(), &options()), &brisk);
    assert!(stack.shut_down_gracefully(TIMEOUT));
    server.wait_ended(TIMEOUT).unwrap();
    assert_eq!(client.recv().unwrap_err().kind(), ErrorKind::Stopped);
}

#[test]
fn a_graceful_shutdown_gives_up_at_its_deadline() {
    let stack = sieved(|kind| kind != DREQ);
    let (_client, server) = connect(&stack, &listen(&soft(), &options()), &options());
    assert!(!stack.shut_down_gracefully(Duration::from_millis(20)));
    assert!(!stack.shut_down_gracefully(Duration::MAX));
    assert!(server.is_open());
}

#[test]
fn when_a_thread_of_the_stack_dies_every_waiter_gets_an_error() {
    let doomed = Arc::new(AtomicBool::new(false));
    let is_doomed = doomed.clone();
    let stack = sieved(move |kind| {
        assert!(kind != 0 || !is_doomed.load(Relaxed), "a fault planted by the test");
        true
    });
    let (listener, other) = (listen(&stack, &options()), soft());
    let (_client, server) = connect(&other, &listener, &options());
    server.wait_confirmed().unwrap();
    let (channel, address) = (stack.event_channel(), listener.addresses()[0]);
    std::thread::scope(|scope| {
        let waiters = [
            scope.spawn(|| server.recv().unwrap_err()),
            scope.spawn(|| listener.accept().unwrap_err()),
            scope.spawn(|| channel.next_event().unwrap_err()),
        ];
        doomed.store(true, Relaxed);
        eventually(|| {
            other.connect_with(address, &options().timeout(OFTEN)).ok();
            waiters.iter().all(|waiter| waiter.is_finished())
        });
        let errors = waiters.map(|waiter| waiter.join().unwrap());
        assert_eq!(errors.each_ref().map(ibcm::Error::kind), [ErrorKind::Stopped; 3]);
        assert!(errors[0].to_string().contains("has died"), "{}", errors[0]);
    });
}
