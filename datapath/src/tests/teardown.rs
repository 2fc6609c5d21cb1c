//! Objects may be dropped in any order, and no buffer is freed while the device may use it.

use std::any::Any;
use std::mem;

use rustix::io::Errno;

use super::*;
use crate::backend::Object;

#[test]
fn every_drop_order_keeps_posted_buffers_until_the_queue_pair_is_destroyed() {
    for mut order in 0..120 {
        let Fixture { mock, domain, pool, completions, mut queue_pair } = fixture(2);
        mock.state().never_flush = true;
        send(&mut queue_pair, &pool, [0]);
        queue_pair.post_recv(pool.take().unwrap(), 1).unwrap();
        let (control, bell) = (Box::new(queue_pair.control()), Box::new(completions.bell()));
        let mut owners: Vec<Box<dyn Any>> =
            vec![control, bell, Box::new(domain), Box::new(completions), Box::new(queue_pair)];
        while let count @ 1.. = owners.len() {
            owners.remove(order % count);
            order /= count;
            if mock.state().count(Object::QueuePair) == 1 {
                assert_eq!(pool.available(), BUFFERS - 2);
            }
        }
        assert_eq!(pool.available(), BUFFERS);
        drop(pool);
        assert!(mock.state().live.is_empty());
        assert_eq!(Arc::strong_count(&mock), 1);
    }
}

#[test]
fn a_dropped_queue_pair_still_ends_every_request_truthfully() {
    let Fixture { mock, pool, mut completions, mut queue_pair, .. } = fixture(24);
    send(&mut queue_pair, &pool, 0..20);
    mock.state().finish_sends();
    send(&mut queue_pair, &pool, [20]);
    queue_pair.post_recv(pool.take().unwrap(), 21).unwrap();
    let mut batch = queue_pair.batch();
    batch.send(pool.take().unwrap(), 22).unwrap();
    mem::forget(batch);
    drop(queue_pair);

    let done: Vec<_> = completions.poll().map(|it| (it.tag, it.status, it.buffers.len())).collect();
    let expected = (0..23).map(|tag| (tag, if tag < 20 { DONE } else { FLUSHED }, 1));
    assert_eq!(done, expected.collect::<Vec<_>>());
    assert_eq!(mock.state().count(Object::QueuePair), 0);
}

#[test]
fn what_the_device_never_flushes_waits_for_the_last_control() {
    let Fixture { mock, pool, mut completions, mut queue_pair, .. } = fixture(2);
    mock.state().never_flush = true;
    send(&mut queue_pair, &pool, [0, 1]);
    let control = queue_pair.control();
    drop(queue_pair);
    assert_eq!(control.query().unwrap().state, Some(QpState::Error));
    assert_eq!(outcomes(&mut completions), []);
    drop(control);
    assert_eq!(outcomes(&mut completions), [(0, FLUSHED), (1, FLUSHED)]);
}

#[test]
fn a_queue_pair_that_cannot_be_destroyed_keeps_its_buffers_for_ever() {
    let Fixture { mock, domain, pool, mut completions, mut queue_pair } = fixture(2);
    mock.state().never_flush = true;
    mock.state().fail_destroy = Some(Object::QueuePair);
    send(&mut queue_pair, &pool, [0]);
    drop(queue_pair);
    assert_eq!(outcomes(&mut completions), []);
    drop((completions, domain));
    assert_eq!((pool.available(), mock.state().live.len()), (BUFFERS - 1, 5));
}

#[test]
fn a_failure_half_way_leaks_nothing() {
    for kind in [Object::Region, Object::Channel, Object::CompletionQueue, Object::QueuePair] {
        let (mock, domain) = domain();
        mock.state().fail_create = Some((kind, Errno::MFILE));
        let made = domain.buffer(1).and_then(|_buffer| {
            let mut completions = CompletionQueue::<u32>::new(domain.device(), 2)?;
            QueuePair::new(&domain, &mut completions, &sizes(1))
        });
        assert!(matches!(made, Err(Error::OutOfDescriptors { .. })));
        assert_eq!(mock.state().live.len(), 1, "{kind:?}");
    }
}

#[test]
fn a_refused_queue_pair_takes_no_entries() {
    let Fixture { mock, domain: own, mut completions, queue_pair: _first, .. } = fixture(1);
    let foreign = QueuePair::new(&domain().1, &mut completions, &sizes(1));
    assert!(matches!(foreign, Err(Error::ForeignCompletionQueue)));
    mock.state().fail_create = Some((Object::QueuePair, Errno::NOMEM));
    assert!(QueuePair::new(&own, &mut completions, &sizes(1)).is_err());
    mock.state().fail_create = None;
    assert!(QueuePair::new(&own, &mut completions, &sizes(1)).is_ok());
}
