//! A lent buffer comes back once, and never while its key lives.

use super::*;
use crate::backend::{Object, WorkCompletion, completion_flag, status};

fn lend(fixture: &mut Fixture, tag: u32) -> Loan {
    fixture
        .queue_pair
        .batch()
        .lend(fixture.pool.take().unwrap(), Access::REMOTE_WRITE, tag)
        .unwrap()
}

fn invalidate_remotely(fixture: &mut Fixture, key: u32) {
    fixture.queue_pair.post_recv((), 0).unwrap();
    let flags = completion_flag::INVALIDATED;
    fixture.mock.state().finish_receive(WorkCompletion {
        flags,
        immediate_or_key: key,
        ..Default::default()
    });
}

#[test]
fn the_peer_ends_a_loan_by_its_present_key_only() {
    let mut fixture = fixture(8);
    let key = lend(&mut fixture, 1).remote().key();
    fixture.mock.state().finish_sends();
    invalidate_remotely(&mut fixture, key - 1);
    assert_eq!(outcomes(&mut fixture.completions), [(0, DONE)]);
    assert!(!fixture.queue_pair.is_idle() && fixture.pool.available() == BUFFERS - 1);

    invalidate_remotely(&mut fixture, key);
    assert_eq!(outcomes(&mut fixture.completions), [(0, DONE), (1, DONE)]);
    assert!(fixture.queue_pair.is_idle() && fixture.pool.available() == BUFFERS);
}

#[test]
fn a_revoked_loan_comes_back_when_the_invalidation_has_completed() {
    let mut fixture = fixture(8);
    let loan = lend(&mut fixture, 1);
    (0..2).for_each(|_| fixture.queue_pair.batch().revoke(loan).unwrap());
    assert_eq!(fixture.mock.state().sends.len(), 2);
    fixture.mock.state().finish_send(status::SUCCESS);
    assert_eq!(outcomes(&mut fixture.completions), []);
    assert_eq!(fixture.mock.state().sends[0].immediate, loan.remote().key());
    fixture.mock.state().finish_sends();
    assert_eq!(outcomes(&mut fixture.completions), [(1, DONE)]);
    fixture.queue_pair.batch().revoke(loan).unwrap();
    assert!(fixture.mock.state().sends.is_empty());
}

#[test]
fn a_late_revocation_does_not_end_the_next_loan_of_its_window() {
    let mut fixture = fixture(8);
    let (first, _second) = (lend(&mut fixture, 1), lend(&mut fixture, 2));
    fixture.queue_pair.batch().revoke(first).unwrap();
    invalidate_remotely(&mut fixture, first.remote().key());
    assert_eq!(outcomes(&mut fixture.completions), [(0, DONE), (1, DONE)]);

    let third = lend(&mut fixture, 3).remote().key();
    assert_eq!(third, first.remote().key() & !0xff, "the low 8 bits wrap, and no others change");
    fixture.mock.state().finish_sends();
    assert_eq!(outcomes(&mut fixture.completions), []);
}

#[test]
fn a_loan_that_cannot_be_made_hands_its_buffer_back() {
    let mut fixture = fixture(8);
    fixture.mock.state().accept = Some(0);
    let mut batch = fixture.queue_pair.batch();
    batch.lend(holding(&fixture.pool, b"mine"), Access::REMOTE_READ, 1).unwrap();
    let (buffers, tag) = batch.submit().unwrap_err().requests.remove(0);
    assert_eq!((&buffers[0][..], tag), (&b"mine"[..], 1));

    let _all = (lend(&mut fixture, 2), lend(&mut fixture, 3));
    let refused = fixture
        .queue_pair
        .batch()
        .lend(fixture.pool.take().unwrap(), Access::empty(), 4)
        .unwrap_err();
    assert!(matches!(refused.error, Error::NoLoanLeft { count: 2 }) && refused.buffers.len() == 1);
}

#[test]
fn loans_end_with_their_queue_pair_however_that_ends() {
    let endings: [fn(&mut Fixture); 2] = [
        |fixture| {
            fixture.queue_pair.control().modify(&QpAttributes::for_state(QpState::Error)).unwrap()
        },
        |fixture| {
            fixture.queue_pair.post_recv((), 0).unwrap();
            let status = status::LOCAL_LENGTH;
            fixture.mock.state().finish_receive(WorkCompletion { status, ..Default::default() });
        },
    ];
    for end in endings {
        for prepare in [|_: &mut State| {}, |state: &mut State| state.has_no_windows = true] {
            let mut fixture = fixture_with(8, prepare);
            lend(&mut fixture, 1);
            fixture.mock.state().finish_sends();
            end(&mut fixture);
            assert_eq!(outcomes(&mut fixture.completions).last(), Some(&(1, FLUSHED)));
            assert_eq!(
                (fixture.pool.available(), fixture.mock.state().count(Object::Region)),
                (BUFFERS, 1)
            );
        }
    }
}

#[test]
fn a_lent_buffer_outlives_the_completion_queue_and_everything_is_freed_in_order() {
    let mut fixture = fixture(8);
    lend(&mut fixture, 1);
    let Fixture { mock, domain, pool, completions, queue_pair } = fixture;
    drop(completions);
    assert_eq!(pool.available(), BUFFERS - 1);
    drop((queue_pair, domain));
    assert_eq!(pool.available(), BUFFERS);
    drop(pool);
    assert!(mock.state().live.is_empty());
}

#[test]
fn without_windows_a_loan_has_a_region_of_its_own_until_it_is_revoked() {
    let mut fixture = fixture_with(8, |state| state.has_no_windows = true);
    let loan = lend(&mut fixture, 1);
    // The mock's remote key is a region's rights.
    assert_eq!(loan.remote().key(), (Access::REMOTE_WRITE | Access::LOCAL_WRITE).bits());
    assert!(!loan.peer_can_invalidate() && fixture.mock.state().count(Object::Region) == 2);
    fixture.queue_pair.batch().revoke(loan).unwrap();
    assert_eq!(outcomes(&mut fixture.completions), [(1, DONE)]);
    assert_eq!(
        (fixture.pool.available(), fixture.mock.state().count(Object::Region)),
        (BUFFERS, 1)
    );

    let undying = lend(&mut fixture, 2);
    fixture.mock.state().fail_destroy = Some(Object::Region);
    fixture.queue_pair.batch().revoke(undying).unwrap();
    assert!(fixture.completions.poll().next().unwrap().buffers.is_empty());
    assert_eq!(fixture.pool.available(), BUFFERS - 1);
}

#[test]
fn a_window_lives_until_its_requests_are_polled_or_its_queue_pair_ends() {
    let mut fixture = fixture(8);
    let memory = fixture.domain.expose(64, Access::empty()).unwrap();
    let [mut dropped, mut kept] = [(); 2].map(|()| fixture.queue_pair.window(&memory).unwrap());
    let mut batch = fixture.queue_pair.batch();
    assert!(batch.bind(&mut dropped, 60..65, Access::REMOTE_READ, 0).is_err());
    batch.bind(&mut dropped, 0..8, Access::REMOTE_READ, 1).unwrap();
    batch.bind(&mut kept, 0..8, Access::REMOTE_READ, 2).unwrap();
    drop((dropped, memory));
    batch.submit().unwrap();
    let windows = |mock: &Mock| mock.state().count(Object::Window) - sizes(8).loans as usize;
    assert_eq!(windows(&fixture.mock), 2);
    fixture.mock.state().finish_sends();
    assert_eq!(outcomes(&mut fixture.completions), [(1, DONE), (2, DONE)]);
    assert_eq!(windows(&fixture.mock), 1);

    let mut other = connected(&fixture.domain, &mut fixture.completions, 8);
    assert!(matches!(other.batch().invalidate(&kept, 3).unwrap_err().error, Error::Foreign(_)));
    let Fixture { mock, domain, pool, completions, queue_pair } = fixture;
    drop((other, domain, pool, completions, queue_pair));
    assert!(mock.state().live.is_empty());
}

#[test]
fn a_window_is_invalidated_once_and_by_the_key_that_the_device_has() {
    let mut fixture = fixture(8);
    let memory = fixture.domain.expose(8, Access::empty()).unwrap();
    let mut window = fixture.queue_pair.window(&memory).unwrap();
    let mut bind = |queue_pair: &mut QueuePair<u32>| {
        let mut batch = queue_pair.batch();
        (
            batch.bind(&mut window, 0..8, Access::REMOTE_READ, 0).unwrap().key(),
            batch.submit().is_ok(),
        )
    };
    fixture.mock.state().accept = Some(0);
    let (key, false) = bind(&mut fixture.queue_pair) else { panic!("the device took it") };
    assert_eq!(bind(&mut fixture.queue_pair), (key, true));
    fixture.queue_pair.batch().invalidate(&window, 1).unwrap();
    assert!(matches!(
        fixture.queue_pair.batch().invalidate(&window, 2).unwrap_err().error,
        Error::NotBound
    ));
    assert_eq!(fixture.mock.state().sends[1].immediate, key);
}

#[test]
fn without_windows_a_loan_made_after_a_failure_comes_back() {
    let mut fixture = fixture_with(8, |state| state.has_no_windows = true);
    fixture.queue_pair.control().modify(&QpAttributes::for_state(QpState::Error)).unwrap();
    assert_eq!(outcomes(&mut fixture.completions), []);
    lend(&mut fixture, 1);
    assert_eq!(outcomes(&mut fixture.completions), [(1, FLUSHED)]);
}

#[test]
fn after_a_failure_a_loan_comes_back_only_once_the_device_has_stopped() {
    for can_be_stopped in [true, false] {
        let mut fixture = fixture(8);
        lend(&mut fixture, 1);
        fixture.mock.state().finish_sends();
        send(&mut fixture.queue_pair, &fixture.pool, [2]);
        fixture.mock.state().finish_send(status::FLUSHED);
        fixture.mock.state().fail_modify = !can_be_stopped;
        let is_back = outcomes(&mut fixture.completions).contains(&(1, FLUSHED));
        let has_stopped =
            fixture.queue_pair.control().query().unwrap().state == Some(QpState::Error);
        assert_eq!([is_back, has_stopped], [can_be_stopped; 2]);
    }
}
