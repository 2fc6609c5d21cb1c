//! What a batch gives the device, and what comes back as completions or refusals.

use std::{mem, thread};

use super::*;
use crate::backend::send_flag::{FENCE, INLINE, SIGNALLED, SOLICITED};
use crate::backend::{WorkCompletion, completion_flag, opcode, status, wc_opcode};

#[test]
fn a_batch_reaches_the_device_as_written_with_one_doorbell() {
    let Fixture { mock, pool, mut completions, mut queue_pair, .. } = fixture(8);
    let remote = Remote::new(0x1000, 9, 16);
    let mut batch = queue_pair.batch();
    let parts = [holding(&pool, b"ab"), holding(&pool, b""), holding(&pool, b"c")];
    batch.send(parts, 0).unwrap().immediate(0x0102_0304).solicited();
    batch.write(holding(&pool, b"de"), remote, 1).unwrap().unsignalled();
    batch.read(holding(&pool, b"...."), remote, 2).unwrap().fence();
    batch.send_inline(b"12345678", 3).unwrap();
    batch.write_inline(b"f", remote, 4).unwrap().immediate(1);
    batch.send((), 5).unwrap();
    batch.submit().unwrap();

    let sends = mock.state().sends.clone();
    let seen: Vec<_> = sends.iter().map(|it| (it.opcode, it.flags, &it.bytes[..])).collect();
    let expected: [(_, _, &[u8]); 6] = [
        (opcode::SEND_WITH_IMMEDIATE, SIGNALLED | SOLICITED, b"abc"),
        (opcode::WRITE, 0, b"de"),
        (opcode::READ, SIGNALLED | FENCE, b"...."),
        (opcode::SEND, SIGNALLED | INLINE, b"12345678"),
        (opcode::WRITE_WITH_IMMEDIATE, SIGNALLED | INLINE, b"f"),
        (opcode::SEND, SIGNALLED, b""),
    ];
    assert_eq!(seen, expected);
    assert_eq!((&sends[0].lengths, sends[0].immediate.to_ne_bytes()), (&vec![2, 1], [1, 2, 3, 4]));
    assert_eq!((sends[1].target, mock.state().doorbells), ((0x1000, 9), 1));
    assert_eq!(pool.available(), BUFFERS - 5);

    mock.state().finish_sends();
    let done: Vec<_> =
        completions.poll().map(|it| (it.kind, it.length, it.buffers.len())).collect();
    let (send, write, read) = (Kind::Send, Kind::Write, Kind::Read);
    let expected =
        [(send, 3, 3), (write, 2, 1), (read, 4, 1), (send, 8, 0), (write, 1, 0), (send, 0, 0)];
    assert_eq!((done, pool.available()), (expected.to_vec(), BUFFERS));
}

#[test]
fn a_receive_offers_its_capacity_and_is_cut_to_what_came() {
    let Fixture { mock, pool, mut completions, mut queue_pair, .. } = fixture(4);
    let mut batch = queue_pair.recv_batch();
    batch.recv([(); 3].map(|()| holding(&pool, b"x")), 0).unwrap();
    batch.recv(pool.take().unwrap(), 1).unwrap();
    batch.submit().unwrap();
    assert_eq!(mock.state().receives[0].lengths, [16; 3]);

    let plain = WorkCompletion { opcode: wc_opcode::RECEIVE, length: 20, ..Default::default() };
    mock.state().finish_receive(plain);
    mock.state().finish_receive(WorkCompletion {
        opcode: wc_opcode::RECEIVE_OF_WRITE,
        flags: completion_flag::IMMEDIATE,
        immediate_or_key: 7u32.to_be(),
        ..plain
    });
    let lengths = |buffers: &Buffers| buffers.iter().map(|it| it.len()).collect::<Vec<_>>();
    let done: Vec<_> = completions
        .poll()
        .map(|it| (it.kind, it.length, it.immediate, lengths(&it.buffers)))
        .collect();
    let expected =
        [(Kind::Receive, 20, None, vec![16, 4, 0]), (Kind::ReceiveOfWrite, 20, Some(7), vec![0])];
    assert_eq!(done, expected);
}

#[test]
fn a_refused_request_comes_back_and_leaves_no_trace() {
    let Fixture { mock, domain, pool, mut completions, mut queue_pair } = fixture(1);
    let foreign = domain.device().create_domain().unwrap().buffer(1).unwrap();
    let mut batch = queue_pair.batch();
    let refused = batch.send([holding(&pool, b"kept"), foreign], 7).err().unwrap();
    assert!(matches!(refused.error, Error::ForeignBuffer));
    assert_eq!((&*refused.buffers[0], refused.buffers.len(), refused.tag), (&b"kept"[..], 2, 7));

    let (short, take) = (Remote::new(0, 0, 3), || pool.take().unwrap());
    let errors = [
        batch.write(take(), short, 0).err(),
        batch.read(take(), short, 0).err(),
        batch.write_inline(b"four", short, 0).err(),
        batch.send_inline(&[0; 9], 0).err(),
        batch.send([(); 4].map(|()| take()), 0).err(),
    ];
    let errors = errors.map(|refused| refused.unwrap().error);
    assert!(errors[..3].iter().all(|error| matches!(error, Error::OutOfBounds { size: 3, .. })));
    assert!(errors[3..].iter().all(|error| matches!(error, Error::OutOfRange { .. })));

    batch.send_inline(b"first", 1).unwrap();
    let full = batch.send_inline(b"second", 2).err().unwrap();
    assert!(matches!(full.error, Error::QueueFull { depth: 1 }));
    batch.submit().unwrap();
    assert_eq!(mock.state().sends[0].bytes, b"first");
    mock.state().finish_sends();
    assert_eq!(queue_pair.send_room(), 0);
    assert_eq!((outcomes(&mut completions), queue_pair.send_room()), (vec![(1, DONE)], 1));
}

#[test]
fn requests_wait_for_their_state() {
    let Fixture { domain, mut completions, .. } = fixture(1);
    let mut queue_pair = QueuePair::new(&domain, &mut completions, &sizes(1)).unwrap();
    let early = queue_pair.post_recv((), 0).unwrap_err().error;
    assert!(matches!(early, Error::NotReady { state: QpState::Reset }));
    queue_pair.control().modify(&QpAttributes::for_state(QpState::Init)).unwrap();
    queue_pair.post_recv((), 0).unwrap();
    let early = queue_pair.batch().send((), 0).err().unwrap().error;
    assert!(matches!(early, Error::NotReady { state: QpState::Init }));
}

#[test]
fn a_partial_post_hands_back_exactly_the_rest() {
    for accepted in 0..5 {
        let Fixture { mock, pool, mut completions, mut queue_pair, .. } = fixture(5);
        mock.state().accept = Some(accepted as usize);
        let mut batch = queue_pair.batch();
        for tag in 0..5 {
            batch.send(holding(&pool, &[tag as u8]), tag).unwrap();
        }
        let rest = batch.submit().unwrap_err().requests;
        let rest = rest.iter().map(|(buffers, tag)| (u32::from(buffers[0][0]), *tag));
        assert!(rest.eq((accepted..5).map(|tag| (tag, tag))));

        send(&mut queue_pair, &pool, accepted..5);
        mock.state().finish_sends();
        assert_eq!(outcomes(&mut completions), [0, 1, 2, 3, 4].map(|tag| (tag, DONE)));
    }
}

#[test]
fn a_receive_that_the_device_refuses_comes_back() {
    let Fixture { mock, pool, mut queue_pair, .. } = fixture(1);
    mock.state().accept = Some(0);
    let refused = queue_pair.post_recv(pool.take().unwrap(), 7).unwrap_err();
    assert_eq!((refused.tag, refused.buffers.len(), queue_pair.recv_room()), (7, 1, 1));
}

#[test]
fn a_dropped_batch_is_submitted_and_a_forgotten_one_goes_with_the_next() {
    let Fixture { mock, mut queue_pair, .. } = fixture(4);
    queue_pair.batch().send_inline(b"dropped", 0).unwrap();
    let (mut batch, mut bytes) = (queue_pair.batch(), *b"forgot");
    batch.send_inline(&bytes, 1).unwrap();
    mem::forget(batch);
    bytes.fill(b'x');
    assert_eq!(mock.state().sends.len(), 1);
    queue_pair.batch().send_inline(&bytes, 2).unwrap();
    let sent: Vec<_> = mock.state().sends.iter().map(|it| it.bytes.clone()).collect();
    assert_eq!(sent, [&b"dropped"[..], b"forgot", b"xxxxxx"]);
}

#[test]
fn unsignalled_requests_alone_never_wedge_the_queue() {
    for depth in 1..=9 {
        let Fixture { mock, mut completions, mut queue_pair, .. } = fixture(depth);
        let (mut posted, mut done) = (0, Vec::new());
        for _ in 0..20 {
            assert!(queue_pair.send_room() > 0, "depth {depth}");
            while queue_pair.batch().send((), posted).map(Staged::unsignalled).is_ok() {
                posted += 1;
            }
            mock.state().finish_sends();
            done.extend(completions.poll().map(|it| it.tag));
        }
        assert!(done.iter().copied().eq(0..posted - (depth - queue_pair.send_room() as u32)));
    }
}

#[test]
fn a_failure_is_pinned_on_its_own_request_and_flushes_later_receives() {
    let Fixture { mock, mut completions, mut queue_pair, .. } = fixture(8);
    for tag in 0..3 {
        queue_pair.batch().send((), tag).unwrap().unsignalled();
    }
    for status in [status::SUCCESS, status::RETRIES_EXCEEDED, status::FLUSHED] {
        mock.state().finish_send(status);
    }
    let failed = Err(WcStatus::RetriesExceeded);
    assert_eq!(outcomes(&mut completions), [(0, DONE), (1, failed), (2, FLUSHED)]);
    queue_pair.post_recv((), 3).unwrap();
    assert_eq!(outcomes(&mut completions), [(3, FLUSHED)]);
}

#[test]
fn an_iterator_dropped_early_loses_nothing() {
    let Fixture { mock, pool, mut completions, mut queue_pair, .. } = fixture(20);
    send(&mut queue_pair, &pool, 0..20);
    mock.state().finish_sends();
    let one_by_one = std::iter::from_fn(|| completions.poll().next());
    assert!(one_by_one.map(|done| done.tag).eq(0..20));
}

#[test]
fn a_shared_queue_routes_completions_and_ignores_stale_ones() {
    let Fixture { mock, domain, pool, mut completions, mut queue_pair } = fixture(2);
    let mut old = connected(&domain, &mut completions, 2);
    let crowded = QueuePair::new(&domain, &mut completions, &sizes(1));
    assert!(matches!(crowded, Err(Error::CompletionQueueTooSmall { needed: 2, free: 0 })));
    send(&mut old, &pool, [1]);
    send(&mut queue_pair, &pool, [2]);
    let stale = mock.state().sends.clone();
    mock.state().finish_sends();
    let done: Vec<_> = completions.poll().map(|it| (it.tag, it.qpn)).collect();
    assert_eq!(done, [(1, old.number()), (2, queue_pair.number())]);

    drop(old);
    let mut successor = connected(&domain, &mut completions, 2);
    send(&mut successor, &pool, [3]);
    send(&mut queue_pair, &pool, [4]);
    stale.iter().for_each(|request| mock.state().report(request, WorkCompletion::default()));
    assert_eq!(outcomes(&mut completions), []);
}

#[test]
fn one_thread_posts_while_another_polls() {
    const COUNT: u32 = 5000;
    let Fixture { mock, pool, mut completions, mut queue_pair, .. } = fixture(3);
    let poster = thread::spawn(move || {
        for tag in 0..COUNT {
            while queue_pair.send_room() == 0 {
                thread::yield_now();
            }
            queue_pair.batch().send(holding(&pool, &tag.to_ne_bytes()), tag).unwrap();
            mock.state().finish_sends();
        }
    });
    for tag in 0..COUNT {
        assert!(completions.wait(std::time::Duration::from_secs(60)).unwrap());
        let done = completions.poll().next().unwrap();
        assert_eq!((done.tag, done.status, &*done.buffers[0]), (tag, DONE, &tag.to_ne_bytes()[..]));
    }
    poster.join().unwrap();
}

#[test]
fn a_failed_transition_names_the_states_and_attributes() {
    let Fixture { mock, domain, mut completions, .. } = fixture(1);
    let control = QueuePair::new(&domain, &mut completions, &sizes(1)).unwrap().control();
    control.modify(&QpAttributes::for_state(QpState::ReadyToReceive)).unwrap();
    for reset in [QpState::Reset, QpState::Unknown(0)] {
        let refusal = control.modify(&QpAttributes::for_state(reset));
        assert!(matches!(refusal, Err(Error::Transition { to: QpState::Reset, .. })));
    }

    control.modify(&QpAttributes::for_state(QpState::Unknown(256))).unwrap_err();

    mock.state().fail_modify = true;
    let mut attributes = QpAttributes::for_state(QpState::ReadyToSend);
    (attributes.port, attributes.retry_count) = (Some(1), Some(8));
    let words = control.modify(&attributes).unwrap_err().to_string();
    for part in ["RTR to RTS", "send_psn is missing", "port is not allowed", "retry_count is 8"] {
        assert!(words.contains(part), "{words}");
    }
}

#[test]
fn a_refused_post_does_not_join_two_runs_of_unsignalled_requests() {
    let Fixture { mock, mut queue_pair, .. } = fixture(4);
    mock.state().accept = Some(2);
    let mut batch = queue_pair.batch();
    for tag in 0..4 {
        batch.send((), tag).unwrap().unsignalled().unsignalled();
    }
    assert_eq!(batch.submit().unwrap_err().requests.len(), 2);
    queue_pair.batch().send((), 2).unwrap().unsignalled();
    let flags: Vec<_> = mock.state().sends.iter().map(|it| it.flags).collect();
    assert_eq!(flags, [0, 0, SIGNALLED]);
}
