//! Windows, loans and atomics that are used as they should be.

use ibcm::Access;
use ibcm::datapath::{Kind, WcStatus};
use ibcm_tests::{TIMEOUT, options, pattern};

use crate::harness::duet;
use crate::link::{Link, SIZE, contents};

const READ_WRITE: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);
/// More rounds than a memory window has keys.
const ROUNDS: usize = 260;

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_window_is_rebound_after_either_end_invalidates_it() {
    duet(
        |side| {
            let mut link = Link::accept(side);
            let memory = link.connection.domain().expose(ROUNDS * 8, Access::empty()).unwrap();
            let mut window = link.connection.queue_pair().window(&memory).unwrap();
            let mut last_key = None;
            for round in 0..ROUNDS {
                let (range, access) = (round * 8..round * 8 + 8, Access::REMOTE_WRITE);
                let remote = link.connection.batch().bind(&mut window, range, access, ()).unwrap();
                link.succeed(Kind::Bind);
                assert_ne!(last_key.replace(remote.key()), Some(remote.key()));
                if round % 2 == 0 {
                    link.post_recv();
                    side.tell_remote(remote);
                    assert_eq!(link.succeed(Kind::Receive).invalidated, Some(remote.key()));
                } else {
                    side.tell_remote(remote);
                    side.meet();
                    link.connection.batch().invalidate(&window, ()).unwrap();
                    link.succeed(Kind::Invalidate);
                }
            }
            assert!(contents(&memory) == pattern(ROUNDS * 8));
        },
        |side| {
            let mut link = Link::connect(side);
            for (round, bytes) in pattern(ROUNDS * 8).chunks(8).enumerate() {
                let remote = side.hear_remote();
                link.write(remote, bytes).unwrap();
                if round % 2 == 0 {
                    link.send_and_invalidate(remote.key(), b"done").unwrap();
                } else {
                    side.meet();
                }
            }
            assert!(link.connection.wait_closed(TIMEOUT));
        },
    );
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_loan_ends_by_the_peer_by_revoking_or_by_a_disconnect() {
    let (question, answer) = (vec![7; SIZE], pattern(SIZE));
    duet(
        |side| {
            let mut link = Link::accept(side);
            let lend = |link: &mut Link| {
                let loan = link.lend(&question, READ_WRITE);
                assert!(loan.peer_can_invalidate());
                side.tell_remote(loan.remote());
                side.meet();
                loan
            };

            let loan = lend(&mut link);
            link.post_recv();
            let message = link.succeed(Kind::Receive);
            assert_eq!(message.invalidated, Some(loan.remote().key()));
            assert!(message.buffers[0][..] == answer);
            assert!(link.succeed(Kind::Loan).buffers[0][..] == answer);

            let loan = lend(&mut link);
            link.connection.batch().revoke(loan).unwrap();
            assert!(link.succeed(Kind::Loan).buffers[0][..] == answer);

            lend(&mut link);
            let flushed = link.next(Kind::Loan);
            assert_eq!(flushed.status, Err(WcStatus::Flushed));
            assert!(flushed.buffers[0][..] == answer);
            drop((message, flushed));
            assert_eq!(link.pool.available(), link.pool.count());
        },
        |side| {
            let mut link = Link::connect(side);
            for round in 0..3 {
                let remote = side.hear_remote();
                assert!(link.read(remote).unwrap() == question);
                link.write(remote, &answer).unwrap();
                side.meet();
                if round == 0 {
                    link.send_and_invalidate(remote.key(), &answer).unwrap();
                }
            }
        },
    );
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn atomics_reach_a_region_and_a_window() {
    const FIRST: u64 = 0x0102_0304_0506_0708;
    const SWAPPED: u64 = 0x1112_1314_1516_1718;
    duet(
        |side| {
            let mut link = Link::accept(side);
            let memory = link.connection.domain().expose(16, Access::REMOTE_ATOMIC).unwrap();
            memory.write_at(0, [FIRST.to_ne_bytes(); 2].as_flattened()).unwrap();
            let mut window = link.connection.queue_pair().window(&memory).unwrap();
            let bound = link.connection.batch().bind(&mut window, 8..16, Access::REMOTE_ATOMIC, ());
            link.succeed(Kind::Bind);
            side.tell_remote(memory.remote());
            side.tell_remote(bound.unwrap());
            side.meet();
            assert_eq!(contents(&memory), [(SWAPPED - 1).to_ne_bytes(); 2].as_flattened());
        },
        |side| {
            let connection = side.stack.connect_with(side.server(), &options()).unwrap();
            for at in [side.hear_remote(), side.hear_remote()] {
                assert_eq!(connection.fetch_add(at, 0xff).unwrap(), FIRST);
                assert_eq!(connection.compare_swap(at, FIRST, 0).unwrap(), FIRST + 0xff);
                assert_eq!(
                    connection.compare_swap(at, FIRST + 0xff, SWAPPED).unwrap(),
                    FIRST + 0xff
                );
                assert_eq!(connection.fetch_add(at, u64::MAX).unwrap(), SWAPPED);
            }
            side.meet();
        },
    );
}
