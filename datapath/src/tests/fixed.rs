//! `FixedQueuePair`: when its buffers are used again, and how it fails.

use std::time::Duration;

use super::*;
use crate::backend::{Object, WorkCompletion, opcode, status, wc_opcode};

fn ready(depth: u32) -> (Arc<Mock>, FixedQueuePair) {
    let (mock, domain) = domain();
    let pair = FixedQueuePair::new(&domain, depth, depth, 8).unwrap();
    pair.control().modify(&QpAttributes::for_state(QpState::ReadyToSend)).unwrap();
    (mock, pair)
}

fn draft(pair: &mut FixedQueuePair, bytes: &[u8]) {
    let mut draft = pair.draft().unwrap();
    draft[..bytes.len()].copy_from_slice(bytes);
    draft.send(bytes.len()).unwrap();
}

fn sent(mock: &Mock) -> Vec<Vec<u8>> {
    mock.state().sends.iter().map(|posted| posted.bytes.clone()).collect()
}

#[test]
fn a_buffer_comes_round_again_only_once_its_send_is_polled() {
    let (mock, mut pair) = ready(3);
    for lap in 0..4 {
        (0..3).for_each(|place| draft(&mut pair, &[lap, place]));
        assert!(sent(&mock).is_empty());
        pair.submit().and_then(|()| pair.submit()).unwrap();
        assert_eq!(sent(&mock), [[lap, 0], [lap, 1], [lap, 2]]);
        mock.state().finish_send(status::SUCCESS);
        assert!(matches!(pair.draft(), Err(Error::QueueFull { depth: 3 })));
        assert_eq!(pair.poll().unwrap(), 1);
        pair.draft().unwrap().fill(0xff);
        assert!(
            mock.state()
                .sends
                .iter()
                .all(|busy| busy.start != pair.draft().unwrap().as_ptr().addr())
        );
        mock.state().finish_sends();
        assert_eq!(pair.wait(None).unwrap(), 2);
    }
    assert_eq!(pair.wait(Duration::ZERO).unwrap(), 0);
}

#[test]
fn a_draft_is_checked_and_takes_no_place_if_it_is_refused() {
    let (mock, mut pair) = ready(2);
    let to = Remote::new(0x1000, 7, 4);
    assert!(matches!(pair.draft().unwrap().send(9), Err(Error::OutOfBounds { size: 8, .. })));
    assert!(matches!(pair.draft().unwrap().write(5, to), Err(Error::OutOfBounds { size: 4, .. })));
    pair.draft().unwrap().write(4, to).unwrap();
    pair.draft().unwrap().send(0).unwrap();
    pair.submit().unwrap();
    let sends = &mock.state().sends.clone();
    assert_eq!((sends[0].opcode, sends[0].target), (opcode::WRITE, (0x1000, 7)));
    assert_eq!((sends[1].opcode, sends[1].lengths.len()), (opcode::SEND, 0));
}

#[test]
fn nothing_is_posted_too_early_or_to_a_queue_of_no_depth() {
    let mut early = FixedQueuePair::new(&domain().1, 1, 1, 8).unwrap();
    assert!(matches!(early.draft(), Err(Error::NotReady { .. })));
    assert!(matches!(early.post_receives(), Err(Error::NotReady { .. })));
    let (_, mut empty) = ready(0);
    assert!(matches!(empty.draft(), Err(Error::QueueFull { depth: 0 })));
    empty.post_receives().and_then(|()| empty.submit()).unwrap();
    assert_eq!(empty.recv(), None);
}

#[test]
fn a_receive_is_posted_again_only_once_its_message_is_read() {
    let (mock, mut pair) = ready(3);
    pair.post_receives().unwrap();
    for lap in 0..4 {
        mock.state().deliver(&[lap; 5], Default::default());
        let write = WorkCompletion {
            opcode: wc_opcode::RECEIVE_OF_WRITE,
            length: 99,
            ..Default::default()
        };
        mock.state().finish_receive(write);
        assert_eq!(pair.wait(None).unwrap(), 0);
        pair.post_receives().unwrap();
        assert_eq!(mock.state().receives.len(), 1);
        assert_eq!(pair.recv(), Some(&[lap; 5][..]));
        assert_eq!(pair.recv(), Some(&[][..]));
        assert_eq!(pair.recv(), None);
        pair.post_receives().unwrap();
        assert_eq!(mock.state().receives.len(), 3);
    }
}

#[test]
fn the_first_failure_stands_and_earlier_messages_can_be_read() {
    let (mock, mut pair) = ready(2);
    pair.post_receives().unwrap();
    (0..2).for_each(|_| draft(&mut pair, b"out"));
    pair.submit().unwrap();
    mock.state().deliver(b"in", Default::default());
    mock.state().finish_send(status::RETRIES_EXCEEDED);
    mock.state().finish_send(status::FLUSHED);
    assert_eq!(pair.poll().unwrap(), 0);
    assert_eq!(pair.recv(), Some(&b"in"[..]));
    for error in [pair.poll().err(), pair.wait(None).err(), pair.draft().err()] {
        assert!(matches!(error, Some(Error::Failed(WcStatus::RetriesExceeded))), "{error:?}");
    }
}

#[test]
fn a_refused_post_ends_the_queue_pair_and_is_not_made_again() {
    let (mock, mut pair) = ready(2);
    (mock.state().accept, mock.state().never_flush) = (Some(0), true);
    draft(&mut pair, b"no");
    assert!(matches!(pair.submit(), Err(Error::Device { .. })));
    assert!(pair.control().is_in_error());
    pair.submit().unwrap();
    assert_eq!(mock.state().doorbells, 1);
    assert!(matches!(pair.poll(), Err(Error::Failed(WcStatus::LocalOperation))));
}

#[test]
fn a_strangers_completion_frees_nothing() {
    let (mock, mut pair) = ready(1);
    draft(&mut pair, b"busy");
    pair.submit().unwrap();
    let strangers = [0, 1, u64::MAX].map(|id| WorkCompletion { id, ..Default::default() });
    mock.state().completions.extend(strangers);
    assert_eq!((pair.poll().unwrap(), pair.recv()), (0, None));
    assert!(pair.draft().is_err());
}

#[test]
fn its_memory_stays_registered_until_the_last_control_is_gone() {
    let (mock, mut pair) = ready(1);
    pair.post_receives().unwrap();
    let control = pair.control();
    drop(pair);
    assert!(control.is_in_error());
    assert_eq!(mock.state().count(Object::Region), 1);
    drop(control);
    assert!(mock.state().live.is_empty());
}
