//! Buffers that are split, frozen, or in a dma-buf.

use bytes::Bytes;
use rustix::io::Errno;

use super::*;
use crate::backend::{Object, WorkCompletion, completion_flag, opcode, send_flag};

fn sent(mock: &Mock) -> Vec<Vec<u8>> {
    mock.state().sends.iter().map(|posted| posted.bytes.clone()).collect()
}

#[test]
fn parts_are_posted_on_their_own_and_the_last_one_returns_the_buffer() {
    let Fixture { mock, pool, mut completions, mut queue_pair, .. } = fixture(4);
    let mut middle = holding(&pool, b"headbody");
    let (head, tail) = (middle.split_to(4).unwrap(), middle.split_off(6).unwrap());
    let shapes = [&head, &middle, &tail].map(|part| (&part[..], part.capacity()));
    assert_eq!(shapes, [(&b"head"[..], 4), (b"body", 6), (b"", 6)]);
    assert!(middle.set_len(7).is_err() && middle.split_off(7).is_err());
    assert_eq!(tail.pool(), pool);

    queue_pair.batch().send(head, 0).unwrap();
    queue_pair.post_recv(tail, 1).unwrap();
    middle.fill(b'x');
    assert_eq!((sent(&mock), &mock.state().receives[0].lengths), (vec![b"head".into()], &vec![6]));
    mock.state().finish_sends();
    mock.state().deliver(b"filled", Default::default());
    let back: Vec<_> = completions.poll().map(|mut done| done.take_buffer().unwrap()).collect();
    assert_eq!([&back[0][..], &middle, &back[1]], [&b"head"[..], b"xxxx", b"filled"]);
    drop(back);
    assert_eq!(pool.available(), BUFFERS - 1);
    drop(middle);
    assert_eq!(pool.available(), BUFFERS);
}

#[test]
fn what_any_part_has_written_is_cleared_for_the_next_user() {
    let pool = domain().1.pool(1, 16).unwrap();
    for writer in 0..3 {
        let mut first = pool.take().unwrap();
        let mut second = first.split_off(4).unwrap();
        let third = second.split_off(6).unwrap();
        let mut parts = [first, second, third];
        parts[writer][3] = 7;
        drop(parts);
        assert_eq!(*pool.take().unwrap(), [0; 16], "part {writer}");
    }
    let mut written_before = pool.take().unwrap();
    written_before.fill(7);
    drop((written_before.split_off(1).unwrap().freeze(), written_before));
    assert_eq!(*pool.take().unwrap(), [0; 16]);
}

#[test]
fn a_frozen_buffer_is_in_many_sends_and_stays_out_of_its_pool_until_the_last_is_polled() {
    let Fixture { mock, domain, pool, mut completions, mut queue_pair } = fixture(2);
    let mut replica = connected(&domain, &mut completions, 2);
    let data = holding(&pool, b"block").freeze();
    queue_pair.batch().send_frozen(holding(&pool, b"put "), &data, 0).unwrap();
    queue_pair.batch().send_frozen((), &data.slice(1..=3).unwrap(), 1).unwrap();
    replica.batch().write_frozen(&data, Remote::new(8, 9, 5), 2).unwrap();
    let short = replica.batch().write_frozen(&data, Remote::new(8, 9, 4), 3).err().unwrap();
    assert!(matches!(short.error, Error::OutOfBounds { .. }));
    assert_eq!(sent(&mock), [&b"put block"[..], b"loc", b"block"]);

    drop(data);
    mock.state().finish_sends();
    let done: Vec<_> = completions.poll().take(2).map(|it| (it.length, it.buffers.len())).collect();
    assert_eq!((done, pool.available()), (vec![(9, 1), (3, 0)], BUFFERS - 1));
    assert_eq!((outcomes(&mut completions), pool.available()), (vec![(2, DONE)], BUFFERS));

    let foreign = domain.device().create_domain().unwrap().buffer(1).unwrap().freeze();
    let refused = replica.batch().send_frozen((), &foreign, 4).err().unwrap();
    assert!(matches!(refused.error, Error::ForeignBuffer));
}

#[test]
fn frozen_bytes_are_sliced_within_their_bounds_and_become_bytes_in_place() {
    let pool = domain().1.pool(1, 16).unwrap();
    let frozen = holding(&pool, b"abcdef").freeze().slice(1..).unwrap();
    #[expect(clippy::reversed_empty_ranges, reason = "it is the bad input")]
    for bad in [0..6, 6..6, 3..2, 0..usize::MAX] {
        assert!(frozen.slice(bad.clone()).is_err(), "{bad:?}");
    }
    assert!(frozen.slice(..=usize::MAX).is_err() && frozen.slice(5..).unwrap().is_empty());
    let (start, bytes) = (frozen.as_ptr(), Bytes::from(frozen));
    assert_eq!((bytes.as_ptr(), &bytes[..], pool.available()), (start, &b"bcdef"[..], 0));
    drop(bytes);
    assert_eq!(pool.available(), 1);
}

/// Its offsets are no addresses of ours, so any touch of its bytes would crash.
fn dmabuf_pool(domain: &Domain) -> Result<DmabufPool> {
    domain.dmabuf_pool(std::io::stdin(), 64, 4, 16)
}

#[test]
fn a_dmabuf_is_posted_by_its_offsets_and_never_touched() {
    let Fixture { mock, domain, pool, mut completions, mut queue_pair } = fixture(4);
    let gpu = dmabuf_pool(&domain).unwrap();
    assert_eq!(mock.state().dmabuf, Some((64, 64)));
    let mut batch = queue_pair.batch();
    batch.send((holding(&pool, b"header"), gpu.take().unwrap()), 0).unwrap();
    batch.read(gpu.take().unwrap(), Remote::new(0, 0, 16), 1).unwrap();
    let loan = batch.lend(gpu.take().unwrap(), Access::REMOTE_WRITE, 3).unwrap();
    batch.submit().unwrap();
    queue_pair.post_recv(gpu.take().unwrap(), 2).unwrap();
    let sends = mock.state().sends.clone();
    assert_eq!((&sends[0].lengths, sends[0].dmabuf_offset), (&vec![6, 16], Some(64)));
    assert_eq!((sends[1].dmabuf_offset, loan.remote().address()), (Some(80), 96));

    mock.state().finish_sends();
    let (flags, immediate_or_key) = (completion_flag::INVALIDATED, loan.remote().key());
    let reply = WorkCompletion { length: 5, flags, immediate_or_key, ..Default::default() };
    mock.state().finish_receive(reply);
    let done = completions.poll().map(|mut done| {
        let back = done.buffers.take_dmabuf().unwrap();
        (done.tag, done.buffers.len(), back.offset(), back.len())
    });
    assert!(done.eq([(0, 1, 64, 16), (1, 0, 80, 16), (2, 0, 112, 5), (3, 0, 96, 16)]));
    let again: Vec<_> = std::iter::from_fn(|| gpu.take().ok()).collect();
    assert!(again.len() == 4 && again.iter().all(|buffer| buffer.len() == 16));
}

#[test]
fn a_dmabuf_that_the_device_cannot_take_or_lend_is_an_error() {
    let Fixture { mock, domain, mut queue_pair, .. } =
        fixture_with(2, |state| state.has_no_windows = true);
    let buffer = dmabuf_pool(&domain).unwrap().take().unwrap();
    let mut refused = queue_pair.batch().lend(buffer, Access::REMOTE_READ, 0).unwrap_err();
    assert!(matches!(refused.error, Error::Unsupported(_)));
    assert!(refused.buffers.take_dmabuf().is_some());
    assert!(domain.dmabuf_pool(std::io::stdin(), usize::MAX, 1, 1).is_err());
    mock.state().fail_create = Some((Object::Region, Errno::OPNOTSUPP));
    assert!(matches!(dmabuf_pool(&domain), Err(Error::Unsupported(_))));
}

#[test]
fn an_inline_send_can_invalidate() {
    let Fixture { mock, mut queue_pair, .. } = fixture(2);
    queue_pair.batch().send_inline_and_invalidate(b"done", 77, 0).unwrap();
    let posted = mock.state().sends[0].clone();
    let flags = send_flag::INLINE | send_flag::SIGNALLED;
    assert_eq!((posted.opcode, posted.flags), (opcode::SEND_WITH_INVALIDATE, flags));
    assert_eq!((posted.immediate, &posted.bytes[..]), (77, &b"done"[..]));
}
