//! What storage protocols need: keys that die, atomics, and queues that are shared.

use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use ibcm::datapath::{
    CompletionQueue, Kind, Operation, Poster, QueuePair, SharedReceiveQueue, WcStatus,
};
use ibcm::mad::Psn;
use ibcm::{Access, Completion, Connection, ErrorKind, QueueSizes, Queues};
use ibcm_tests::{TIMEOUT, both, connect, listen, options, pair, pattern, queued_pair, soft};

type End = Connection<Queues<()>>;

fn next(end: &mut End) -> Completion<()> {
    end.next_completion(TIMEOUT).unwrap()
}

#[test]
fn a_lent_buffer_comes_back_filled_after_the_message_that_kills_its_key() {
    let [mut host, mut target] = queued_pair(&QueueSizes::default().loans(1));
    let [ours, theirs] = [&host, &target].map(|end| end.domain().pool(1, 10_000).unwrap());
    let mut last = None;
    // More rounds than a window has keys.
    for round in 0..300 {
        host.post_recv((), ()).unwrap();
        let loan = host.batch().lend(ours.take().unwrap(), Access::REMOTE_WRITE, ()).unwrap();
        let mut data = theirs.take().unwrap();
        data.fill(round as u8);
        let mut batch = target.batch();
        batch.write(data, loan.remote(), ()).unwrap();
        batch.send_and_invalidate((), loan.remote().key(), ()).unwrap();
        batch.submit().unwrap();
        assert_eq!(next(&mut host).invalidated, Some(loan.remote().key()));
        let back = next(&mut host);
        assert_eq!((back.kind, &back.buffers[0][..]), (Kind::Loan, &[round as u8; 10_000][..]));
        (0..2).for_each(|_| next(&mut target).status.unwrap());
        last = Some(loan.remote());
    }
    target.batch().write(theirs.take().unwrap(), last.unwrap(), ()).unwrap();
    assert_eq!(next(&mut target).status, Err(WcStatus::RemoteAccess));
}

#[test]
fn a_loan_comes_back_when_the_peer_disconnects() {
    let [mut host, target] = queued_pair(&QueueSizes::default().loans(1));
    let buffer = host.domain().buffer(8).unwrap();
    host.batch().lend(buffer, Access::REMOTE_READ, ()).unwrap();
    drop(target);
    let back = next(&mut host);
    assert_eq!(
        (back.kind, back.status, back.buffers.len()),
        (Kind::Loan, Err(WcStatus::Flushed), 1)
    );
    assert_eq!(host.next_completion(TIMEOUT).unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn a_window_opens_its_range_until_it_is_invalidated() {
    let [mut owner, mut peer] = queued_pair(&QueueSizes::default());
    let memory = owner.domain().expose(64, Access::empty()).unwrap();
    memory.write_at(0, &pattern(64)).unwrap();
    let mut window = owner.queue_pair().window(&memory).unwrap();
    let part = owner.batch().bind(&mut window, 8..24, Access::REMOTE_READ, ()).unwrap();
    assert_eq!(next(&mut owner).status, Ok(()));
    let mut read = || {
        let buffer = peer.domain().buffer(16).unwrap();
        peer.batch().read(buffer, part, ()).unwrap();
        next(&mut peer)
    };
    assert_eq!(read().buffers[0][..], pattern(64)[8..24]);
    owner.batch().invalidate(&window, ()).unwrap();
    assert_eq!(next(&mut owner).status, Ok(()));
    assert_eq!(read().status, Err(WcStatus::RemoteAccess));
}

#[test]
fn atomics_from_many_threads_each_take_effect_once() {
    let (client, server) = pair();
    let memory = server.domain().expose(8, Access::REMOTE_ATOMIC).unwrap();
    let add =
        || (0..100).map(|_| client.fetch_add(memory.remote(), 1).unwrap()).collect::<Vec<_>>();
    let mut seen = <[_; 2]>::from(both(add, add)).concat();
    seen.sort_unstable();
    assert!(seen.into_iter().eq(0..200));
    assert_eq!([7, 200].map(|old| client.compare_swap(memory.remote(), old, 5).unwrap()), [200; 2]);
    assert_eq!(memory.atomic(0).unwrap().load(SeqCst), 5);
}

#[test]
fn many_connections_share_two_buffers_and_one_completion_queue() {
    const CLIENTS: u8 = 20;
    let (near, far) = (soft(), soft());
    let listener = listen(&far, &options());
    let domain = far.domain(far.addresses()[0]).unwrap();
    let mut completions = CompletionQueue::new(domain.device(), 64).unwrap();
    let mut shared = SharedReceiveQueue::new(&domain, &mut completions, 2).unwrap();
    let pool = domain.pool(2, 4096).unwrap();
    (0..2).for_each(|_| shared.post_recv(pool.take().unwrap(), ()).unwrap());
    thread::scope(|scope| {
        for number in 0..CLIENTS {
            let (near, address) = (&near, listener.addresses()[0]);
            scope.spawn(move || {
                let options = options().private_data(&[number]).mtu(ibcm::Mtu::Bytes256);
                let client = near.connect_with(address, &options).unwrap();
                assert!(client.terms().srq);
                client.send(&[number; 4096]).unwrap();
            });
        }
        let mut accepted = HashMap::new();
        for _ in 0..CLIENTS {
            let sizes = QueueSizes::default().sends(1);
            let queue_pair =
                QueuePair::with_shared_receives(&shared, &mut completions, &sizes).unwrap();
            let pending = listener.next_request().unwrap().adopt(queue_pair.control()).unwrap();
            accepted.insert(queue_pair.number(), (pending.accept().unwrap(), queue_pair));
        }
        while !accepted.is_empty() {
            assert!(completions.wait(TIMEOUT).unwrap());
            let mut done = completions.poll().next().unwrap();
            let (connection, _) = accepted.remove(&done.qpn).unwrap();
            assert!(done.buffers[0][..] == [connection.private_data()[0]; 4096]);
            shared.post_recv(done.take_buffer().unwrap(), ()).unwrap();
            connection.wait_closed(TIMEOUT);
        }
    });
}

#[test]
fn four_threads_share_a_queue_pair_and_every_message_is_verified() {
    const MESSAGES: u32 = 2000;
    let message = |thread: u32, number: u32| {
        [&thread.to_be_bytes()[..], &number.to_be_bytes(), &pattern(number as usize % 500)].concat()
    };
    let send_all = |thread: u32, mut poster: Poster<(u32, u32)>| {
        let pool = poster.domain().pool(poster.send_room(), 512).unwrap();
        let mut unposted = 0..MESSAGES;
        for expected in 0..MESSAGES {
            for number in unposted.by_ref().take(poster.send_room()) {
                let mut buffer = pool.take().unwrap();
                buffer.fill_from(&message(thread, number)).unwrap();
                poster.post(Operation::Send, buffer, (thread, number)).unwrap();
            }
            let done = poster.wait(TIMEOUT).unwrap().unwrap();
            assert_eq!((done.tag, done.status), ((thread, expected), Ok(())));
        }
    };
    let [client, mut server] = queued_pair(&QueueSizes::default());
    let pool = server.domain().pool(64, 512).unwrap();
    (0..64).for_each(|_| server.post_recv(pool.take().unwrap(), (0, 0)).unwrap());
    let (_open, posters) = client.share(4).unwrap();
    thread::scope(|scope| {
        for (thread, poster) in (0..).zip(posters) {
            scope.spawn(move || send_all(thread, poster));
        }
        let mut counts = [0; 4];
        while counts != [MESSAGES; 4] {
            let buffer = server.next_completion(TIMEOUT).unwrap().take_buffer().unwrap();
            let thread = usize::from(buffer[3]);
            assert_eq!(buffer[..], message(thread as u32, counts[thread]));
            counts[thread] += 1;
            server.post_recv(buffer, (0, 0)).unwrap();
        }
    });
}

#[test]
fn each_end_may_choose_the_psn_that_its_peer_sends_from() {
    let listener = listen(&soft(), &options().psn(Psn(0)));
    let (client, server) = connect(&soft(), &listener, &options().psn(Psn(77)));
    let psns = [&client, &server].map(|end| end.qp_attributes().unwrap().send_psn.unwrap());
    assert_eq!(psns, [Psn(0), Psn(77)]);
    assert_eq!([client.terms().psn, server.terms().psn], psns);
}
