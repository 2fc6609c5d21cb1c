//! A forbidden access fails at both ends as it does between two rxe, and touches no memory.

use ibcm::datapath::Kind;
use ibcm::datapath::WcStatus::{self, Flushed, RemoteAccess, RemoteInvalidRequest};
use ibcm::{Access, Remote};
use ibcm_tests::{TIMEOUT, pattern};

use crate::harness::{Side, duet};
use crate::link::{Link, SIZE, contents};

/// What is wrong with the key and range that the client gets.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    WrongKey,
    PastTheRegion,
    BeforeTheRegion,
    Misaligned,
    RegionLacksTheRight,
    WindowLacksTheRight,
    PastTheWindow,
    WindowInvalidated,
    WindowInvalidatedByThePeer,
    WindowRebound,
    WindowDropped,
    PastTheLoan,
    LoanRevoked,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Attempt {
    Write,
    Read,
    Atomic,
    Invalidate,
}

const ALL: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE).union(Access::REMOTE_ATOMIC);

fn cases(server_is_soft: bool, client_is_soft: bool) -> Vec<(Flaw, Attempt)> {
    use {Attempt::*, Flaw::*};
    let of_any_access =
        [WrongKey, PastTheRegion, RegionLacksTheRight, WindowLacksTheRight, WindowInvalidated];
    let of_a_write = [
        BeforeTheRegion,
        WindowInvalidatedByThePeer,
        WindowRebound,
        WindowDropped,
        PastTheLoan,
        LoanRevoked,
    ];
    let mut cases = vec![(WrongKey, Invalidate)];
    cases.extend(
        of_any_access
            .into_iter()
            .flat_map(|flaw| [Write, Read, Atomic].map(|attempt| (flaw, attempt))),
    );
    cases.extend(of_a_write.map(|flaw| (flaw, Write)));
    // rxe checks only the range of a window's region.
    cases.extend(server_is_soft.then_some((PastTheWindow, Write)));
    // rxe does not send a misaligned atomic.
    cases.extend(client_is_soft.then_some((Misaligned, Atomic)));
    cases
}

/// The status of the client's request, and of a receive that the server has posted.
fn statuses(flaw: Flaw, attempt: Attempt) -> [Result<(), WcStatus>; 2] {
    match (flaw, attempt) {
        (_, Attempt::Invalidate) => [Ok(()), Err(RemoteInvalidRequest)],
        (Flaw::Misaligned, _) => [Err(RemoteInvalidRequest), Err(Flushed)],
        _ => [Err(RemoteAccess), Err(Flushed)],
    }
}

fn peer_is_soft(side: &Side) -> bool {
    side.tell(side.is_soft.into());
    side.hear() == 1
}

/// Gives the status of a receive that the server had posted, and whether its memory is untouched.
fn suffer(side: &Side, flaw: Flaw, attempt: Attempt) -> (Result<(), WcStatus>, bool) {
    let mut link = Link::accept(side);
    let all_but_the_needed = ALL
        - match attempt {
            Attempt::Read => Access::REMOTE_READ,
            Attempt::Atomic => Access::REMOTE_ATOMIC,
            _ => Access::REMOTE_WRITE,
        };
    let rights = |lacking| if flaw == lacking { all_but_the_needed } else { ALL };
    let memory = link.connection.domain().expose(SIZE, rights(Flaw::RegionLacksTheRight)).unwrap();
    memory.write_at(0, &pattern(SIZE)).unwrap();
    let mut window = link.connection.queue_pair().window(&memory).unwrap();
    let mut bind = |link: &mut Link| {
        let rights = rights(Flaw::WindowLacksTheRight);
        let bound = link.connection.batch().bind(&mut window, 64..128, rights, ()).unwrap();
        link.succeed(Kind::Bind);
        bound
    };
    let (whole, bound) = (memory.remote(), bind(&mut link));
    let moved =
        |from: Remote, by: i64| Remote::new(from.address().wrapping_add_signed(by), from.key(), 8);
    if flaw == Flaw::WindowInvalidatedByThePeer {
        link.post_recv();
        side.tell_remote(bound);
        link.succeed(Kind::Receive);
    } else if matches!(flaw, Flaw::WindowInvalidated | Flaw::WindowRebound) {
        link.connection.batch().invalidate(&window, ()).unwrap();
        link.succeed(Kind::Invalidate);
    }
    let mut returned = None;
    let remote = match flaw {
        Flaw::WrongKey => Remote::new(whole.address(), whole.key() ^ 1, 8),
        Flaw::PastTheRegion => {
            moved(whole, SIZE as i64 - if attempt == Attempt::Atomic { 0 } else { 7 })
        }
        Flaw::BeforeTheRegion => moved(whole, -1),
        Flaw::Misaligned => moved(whole, 4),
        Flaw::RegionLacksTheRight => whole,
        Flaw::PastTheWindow => moved(bound, 57),
        Flaw::WindowLacksTheRight | Flaw::WindowInvalidated | Flaw::WindowInvalidatedByThePeer => {
            bound
        }
        Flaw::WindowRebound => {
            link.connection.batch().bind(&mut window, 64..128, ALL, ()).unwrap();
            link.succeed(Kind::Bind);
            bound
        }
        Flaw::WindowDropped => {
            drop(window);
            bound
        }
        Flaw::PastTheLoan => {
            let loan = link.lend(&pattern(SIZE), ALL).remote();
            returned = Some(link.buffer(&pattern(SIZE)));
            let neighbour = returned.as_ref().unwrap().as_ptr() as u64;
            Remote::new(neighbour, loan.key(), 8)
        }
        Flaw::LoanRevoked => {
            let loan = link.lend(&pattern(SIZE), ALL);
            let mut batch = link.connection.batch();
            // The second revocation must not reach rxe.
            (0..2).for_each(|_| batch.revoke(loan).unwrap());
            batch.submit().unwrap();
            returned = link.succeed(Kind::Loan).take_buffer();
            loan.remote()
        }
    };
    link.post_recv();
    side.tell_remote(remote.slice(0, 8).unwrap());
    side.meet();
    // The device ends the receive by itself, as the client stays connected.
    let received = link.connection.next_completion(TIMEOUT).unwrap().status;
    side.meet();
    let bytes = returned.map_or_else(|| contents(&memory), |buffer| buffer.to_vec());
    (received, bytes == pattern(SIZE))
}

fn try_it(side: &Side, flaw: Flaw, attempt: Attempt) -> Result<(), WcStatus> {
    let mut link = Link::connect(side);
    if flaw == Flaw::WindowInvalidatedByThePeer {
        link.send_and_invalidate(side.hear_remote().key(), b"done").unwrap();
    }
    let remote = side.hear_remote();
    let outcome = match attempt {
        Attempt::Write => link.write(remote, &[0xee; 8]),
        Attempt::Read => link.read(remote).map(drop),
        Attempt::Atomic => link.fetch_add(remote, 1).map(drop),
        Attempt::Invalidate => link.send_and_invalidate(remote.key(), b"done"),
    };
    side.meet();
    side.meet();
    outcome
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_forbidden_access_fails_at_both_ends_and_touches_nothing() {
    duet(
        |side| {
            for (flaw, attempt) in cases(side.is_soft, peer_is_soft(side)) {
                let expected = (statuses(flaw, attempt)[1], true);
                assert_eq!(suffer(side, flaw, attempt), expected, "{flaw:?}, {attempt:?}");
            }
        },
        |side| {
            for (flaw, attempt) in cases(peer_is_soft(side), side.is_soft) {
                let expected = statuses(flaw, attempt)[0];
                assert_eq!(try_it(side, flaw, attempt), expected, "{flaw:?}, {attempt:?}");
            }
        },
    );
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn rxe_hands_a_misaligned_atomic_back() {
    duet(
        |side| assert!(Link::accept(side).connection.wait_closed(TIMEOUT)),
        |side| {
            let mut link = Link::connect(side);
            if !side.is_soft {
                let mut batch = link.connection.batch();
                batch.fetch_add(link.pool.take().unwrap(), Remote::new(4, 0, 8), 1, ()).unwrap();
                let refused = batch.submit().unwrap_err();
                assert_eq!((refused.requests.len(), refused.requests[0].0.len()), (1, 1));
                link.write(Remote::default(), &[]).expect("the connection still works");
            }
        },
    );
}
