//! One receive queue for many connections, and one queue pair for many threads.

use std::collections::HashMap;
use std::thread;

use ibcm::datapath::{CompletionQueue, Operation, Poster, QueuePair, SharedReceiveQueue, WcStatus};
use ibcm::{Access, Pool, QueueSizes, Remote};
use ibcm_tests::{TIMEOUT, options, pattern};

use crate::harness::duet;
use crate::link::contents;

const SENDERS: u8 = 4;
const MESSAGES: u8 = 40;

/// A message of one to three packets.
fn message(sender: u8, number: u8) -> Vec<u8> {
    [vec![sender, number], pattern(usize::from(number) * 70)].concat()
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn connections_share_a_receive_queue() {
    // There are fewer receives than connections, so that the shared queue runs empty.
    const DEPTH: u32 = 3;
    duet(
        |side| {
            let domain = side.stack.domain(side.ip).unwrap();
            let pool = domain.pool(DEPTH as usize, 4096).unwrap();
            let mut completions = CompletionQueue::new(domain.device(), 64).unwrap();
            let mut shared = SharedReceiveQueue::new(&domain, &mut completions, DEPTH).unwrap();
            while let Ok(buffer) = pool.take() {
                shared.post_recv(buffer, ()).unwrap();
            }
            let listener = side.listen(&options());
            let accept = |sender| {
                let sizes = QueueSizes::default().sends(1);
                let made =
                    QueuePair::with_shared_receives(&shared, &mut completions, &sizes).unwrap();
                let request = listener.next_request_timeout(TIMEOUT).unwrap();
                let connection = request.adopt(made.control()).unwrap().accept().unwrap();
                (made.number(), (sender, 0, connection, made))
            };
            let mut senders: HashMap<_, _> = (0..SENDERS).map(accept).collect();
            // Each sender disconnects when it is done, which must not disturb the others.
            for _ in 0..SENDERS * MESSAGES {
                assert!(completions.wait(TIMEOUT).unwrap());
                let mut done = completions.poll().next().unwrap();
                done.status.unwrap();
                let (sender, number, ..) = senders.get_mut(&done.qpn).unwrap();
                assert!(done.buffers[0][..] == message(*sender, *number));
                *number += 1;
                shared.post_recv(done.take_buffer().unwrap(), ()).unwrap();
            }
            side.meet();
            drop((senders, shared));
            // The stack may still be closing one of them.
            assert!(completions.wait(TIMEOUT).unwrap());
            let left: Vec<_> = completions.poll().map(|done| done.status).collect();
            assert_eq!(left, [Err(WcStatus::Flushed); DEPTH as usize]);
            assert_eq!(pool.available(), pool.count());
        },
        |side| {
            let server = side.server();
            thread::scope(|scope| {
                for sender in 0..SENDERS {
                    let connection = side.stack.connect_with(server, &options()).unwrap();
                    assert!(connection.terms().srq);
                    scope.spawn(move || {
                        (0..MESSAGES).for_each(|n| connection.send(&message(sender, n)).unwrap());
                    });
                }
            });
            side.meet();
        },
    );
}

/// Sends its messages, each with an atomic beside it, and gives what those fetched.
fn post_all(mut poster: Poster<(u8, u8)>, sender: u8, pool: &Pool, counter: Remote) -> Vec<u64> {
    let take = |number| {
        let mut buffer = pool.take().unwrap();
        buffer.fill_from(&message(sender, number)).unwrap();
        buffer
    };
    let round = |number| {
        for operation in [Operation::Send, Operation::FetchAdd(counter, 1)] {
            poster.post(operation, take(number), (sender, number)).unwrap();
        }
        let both = [(); 2].map(|()| poster.wait(TIMEOUT).unwrap().unwrap());
        for done in &both {
            assert_eq!((done.tag, done.status), ((sender, number), Ok(())));
        }
        both[1].fetched().unwrap()
    };
    (0..MESSAGES).map(round).collect()
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn four_threads_share_a_queue_pair() {
    const TOTAL: u64 = SENDERS as u64 * MESSAGES as u64;
    duet(
        |side| {
            let connection = side.listen(&options()).accept_timeout(TIMEOUT).unwrap();
            let counter = connection.domain().expose(8, Access::REMOTE_ATOMIC).unwrap();
            side.tell_remote(counter.remote());
            let mut numbers = [0; SENDERS as usize];
            while let Some(received) = connection.recv_timeout(TIMEOUT).unwrap() {
                let number = &mut numbers[usize::from(received[0])];
                assert!(received == message(received[0], *number));
                *number += 1;
            }
            assert_eq!(numbers, [MESSAGES; SENDERS as usize]);
            assert_eq!(contents(&counter), TOTAL.to_ne_bytes());
        },
        |side| {
            let route = side.stack.route(side.server(), &options()).unwrap();
            let pool = &route.domain().pool(2 * usize::from(SENDERS), 4096).unwrap();
            let connection = route.prepare(&QueueSizes::default()).unwrap().connect().unwrap();
            let (_connection, posters) = connection.share(SENDERS.into()).unwrap();
            let counter = side.hear_remote();
            let mut fetched: Vec<_> = thread::scope(|scope| {
                let start =
                    |(poster, sender)| scope.spawn(move || post_all(poster, sender, pool, counter));
                let threads: Vec<_> = posters.into_iter().zip(0..).map(start).collect();
                threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
            });
            fetched.sort();
            assert!(fetched.into_iter().eq(0..TOTAL));
        },
    );
}
