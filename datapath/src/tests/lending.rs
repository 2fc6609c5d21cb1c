//! A lent buffer comes back once, and never while its key lives.

use super::*;
use crate::seam::{Object, WorkCompletion, completion_flag, status};

fn lend(rig: &mut Rig, tag: u32) -> Loan {
    rig.queue_pair.batch().lend(rig.pool.take().unwrap(), Access::REMOTE_WRITE, tag).unwrap()
}

fn invalidate_from_afar(rig: &mut Rig, key: u32) {
    rig.queue_pair.post_recv((), 0).unwrap();
    let flags = completion_flag::INVALIDATED;
    rig.mock.state().finish_receive(WorkCompletion {
        flags,
        immediate_or_key: key,
        ..Default::default()
    });
}

#[test]
fn the_peer_ends_a_loan_by_its_present_key_only() {
    let mut rig = rig(8);
    let key = lend(&mut rig, 1).remote().key();
    rig.mock.state().finish_sends();
    invalidate_from_afar(&mut rig, key - 1);
    assert_eq!(outcomes(&mut rig.completions), [(0, DONE)]);
    assert!(!rig.queue_pair.is_idle() && rig.pool.available() == BUFFERS - 1);

    invalidate_from_afar(&mut rig, key);
    assert_eq!(outcomes(&mut rig.completions), [(0, DONE), (1, DONE)]);
    assert!(rig.queue_pair.is_idle() && rig.pool.available() == BUFFERS);
}

#[test]
fn a_revoked_loan_comes_back_when_the_invalidation_has_completed() {
    let mut rig = rig(8);
    let loan = lend(&mut rig, 1);
    (0..2).for_each(|_| rig.queue_pair.batch().revoke(loan).unwrap());
    assert_eq!(rig.mock.state().sends.len(), 2);
    rig.mock.state().finish_send(status::SUCCESS);
    assert_eq!(outcomes(&mut rig.completions), []);
    assert_eq!(rig.mock.state().sends[0].immediate, loan.remote().key());
    rig.mock.state().finish_sends();
    assert_eq!(outcomes(&mut rig.completions), [(1, DONE)]);
    rig.queue_pair.batch().revoke(loan).unwrap();
    assert!(rig.mock.state().sends.is_empty());
}

#[test]
fn a_late_revocation_does_not_end_the_next_loan_of_its_window() {
    let mut rig = rig(8);
    let (first, _second) = (lend(&mut rig, 1), lend(&mut rig, 2));
    rig.queue_pair.batch().revoke(first).unwrap();
    invalidate_from_afar(&mut rig, first.remote().key());
    assert_eq!(outcomes(&mut rig.completions), [(0, DONE), (1, DONE)]);

    let third = lend(&mut rig, 3).remote().key();
    assert_eq!(third, first.remote().key() & !0xff, "the low 8 bits wrap, and no others change");
    rig.mock.state().finish_sends();
    assert_eq!(outcomes(&mut rig.completions), []);
}

#[test]
fn a_loan_that_cannot_be_made_hands_its_buffer_back() {
    let mut rig = rig(8);
    rig.mock.state().accept = Some(0);
    let mut batch = rig.queue_pair.batch();
    batch.lend(holding(&rig.pool, b"mine"), Access::REMOTE_READ, 1).unwrap();
    let (buffers, tag) = batch.submit().unwrap_err().requests.remove(0);
    assert_eq!((&buffers[0][..], tag), (&b"mine"[..], 1));

    let _all = (lend(&mut rig, 2), lend(&mut rig, 3));
    let refused =
        rig.queue_pair.batch().lend(rig.pool.take().unwrap(), Access::empty(), 4).unwrap_err();
    assert!(matches!(refused.error, Error::NoLoanLeft { count: 2 }) && refused.buffers.len() == 1);
}

#[test]
fn loans_end_with_their_queue_pair_however_that_ends() {
    let endings: [fn(&mut Rig); 2] = [
        |rig| rig.queue_pair.control().modify(&QpAttributes::for_state(QpState::Error)).unwrap(),
        |rig| {
            rig.queue_pair.post_recv((), 0).unwrap();
            let status = status::LOCAL_LENGTH;
            rig.mock.state().finish_receive(WorkCompletion { status, ..Default::default() });
        },
    ];
    for end in endings {
        for prepare in [|_: &mut State| {}, |state: &mut State| state.has_no_windows = true] {
            let mut rig = rig_with(8, prepare);
            lend(&mut rig, 1);
            rig.mock.state().finish_sends();
            end(&mut rig);
            assert_eq!(outcomes(&mut rig.completions).last(), Some(&(1, FLUSHED)));
            assert_eq!(
                (rig.pool.available(), rig.mock.state().count(Object::Region)),
                (BUFFERS, 1)
            );
        }
    }
}

#[test]
fn a_lent_buffer_outlives_the_completion_queue_and_everything_is_freed_in_order() {
    let mut rig = rig(8);
    lend(&mut rig, 1);
    let Rig { mock, domain, pool, completions, queue_pair } = rig;
    drop(completions);
    assert_eq!(pool.available(), BUFFERS - 1);
    drop((queue_pair, domain));
    assert_eq!(pool.available(), BUFFERS);
    drop(pool);
    assert!(mock.state().live.is_empty());
}

#[test]
fn without_windows_a_loan_has_a_region_of_its_own_until_it_is_revoked() {
    let mut rig = rig_with(8, |state| state.has_no_windows = true);
    let loan = lend(&mut rig, 1);
    // The mock's remote key is a region's rights.
    assert_eq!(loan.remote().key(), (Access::REMOTE_WRITE | Access::LOCAL_WRITE).bits());
    assert!(!loan.peer_can_invalidate() && rig.mock.state().count(Object::Region) == 2);
    rig.queue_pair.batch().revoke(loan).unwrap();
    assert_eq!(outcomes(&mut rig.completions), [(1, DONE)]);
    assert_eq!((rig.pool.available(), rig.mock.state().count(Object::Region)), (BUFFERS, 1));

    let undying = lend(&mut rig, 2);
    rig.mock.state().fail_destroy = Some(Object::Region);
    rig.queue_pair.batch().revoke(undying).unwrap();
    assert!(rig.completions.poll().next().unwrap().buffers.is_empty());
    assert_eq!(rig.pool.available(), BUFFERS - 1);
}

#[test]
fn a_window_lives_until_its_requests_are_polled_or_its_queue_pair_ends() {
    let mut rig = rig(8);
    let memory = rig.domain.expose(64, Access::empty()).unwrap();
    let [mut dropped, mut kept] = [(); 2].map(|()| rig.queue_pair.window(&memory).unwrap());
    let mut batch = rig.queue_pair.batch();
    assert!(batch.bind(&mut dropped, 60..65, Access::REMOTE_READ, 0).is_err());
    batch.bind(&mut dropped, 0..8, Access::REMOTE_READ, 1).unwrap();
    batch.bind(&mut kept, 0..8, Access::REMOTE_READ, 2).unwrap();
    drop((dropped, memory));
    batch.submit().unwrap();
    let windows = |mock: &Mock| mock.state().count(Object::Window) - sizes(8).loans as usize;
    assert_eq!(windows(&rig.mock), 2);
    rig.mock.state().finish_sends();
    assert_eq!(outcomes(&mut rig.completions), [(1, DONE), (2, DONE)]);
    assert_eq!(windows(&rig.mock), 1);

    let mut other = connected(&rig.domain, &mut rig.completions, 8);
    assert!(matches!(other.batch().invalidate(&kept, 3).unwrap_err().error, Error::Foreign(_)));
    let Rig { mock, domain, pool, completions, queue_pair } = rig;
    drop((other, domain, pool, completions, queue_pair));
    assert!(mock.state().live.is_empty());
}

#[test]
fn a_window_is_invalidated_once_and_by_the_key_that_the_device_has() {
    let mut rig = rig(8);
    let memory = rig.domain.expose(8, Access::empty()).unwrap();
    let mut window = rig.queue_pair.window(&memory).unwrap();
    let mut bind = |queue_pair: &mut QueuePair<u32>| {
        let mut batch = queue_pair.batch();
        (
            batch.bind(&mut window, 0..8, Access::REMOTE_READ, 0).unwrap().key(),
            batch.submit().is_ok(),
        )
    };
    rig.mock.state().accept = Some(0);
    let (key, false) = bind(&mut rig.queue_pair) else { panic!("the device took it") };
    assert_eq!(bind(&mut rig.queue_pair), (key, true));
    rig.queue_pair.batch().invalidate(&window, 1).unwrap();
    assert!(matches!(
        rig.queue_pair.batch().invalidate(&window, 2).unwrap_err().error,
        Error::NotBound
    ));
    assert_eq!(rig.mock.state().sends[1].immediate, key);
}

#[test]
fn without_windows_a_loan_made_after_a_failure_comes_back() {
    let mut rig = rig_with(8, |state| state.has_no_windows = true);
    rig.queue_pair.control().modify(&QpAttributes::for_state(QpState::Error)).unwrap();
    assert_eq!(outcomes(&mut rig.completions), []);
    lend(&mut rig, 1);
    assert_eq!(outcomes(&mut rig.completions), [(1, FLUSHED)]);
}
