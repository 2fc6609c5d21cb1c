//! Sleeping on a completion queue, growing it, and learning of a connection's end from it.

use std::thread;
use std::time::{Duration, Instant};

use super::*;

fn look(bell: &Bell) -> Wake {
    bell.wait(Some(Instant::now())).unwrap()
}

#[test]
fn the_bell_reports_each_cause_once() {
    let Fixture { mock, pool, mut completions, mut queue_pair, .. } = fixture(2);
    let bell = completions.bell();
    bell.ring();
    bell.ring();
    assert_eq!([look(&bell), look(&bell)], [Wake::Rung, Wake::TimedOut]);

    completions.arm().unwrap();
    send(&mut queue_pair, &pool, [0]);
    mock.state().finish_sends();
    assert_eq!([look(&bell), look(&bell)], [Wake::Notified, Wake::TimedOut]);

    drop(queue_pair);
    assert_eq!(look(&bell), Wake::Rung);
}

#[test]
fn a_ring_wakes_a_sleeper_on_another_thread() {
    let bell = fixture(1).completions.bell();
    thread::scope(|scope| {
        let sleeper = scope.spawn(|| bell.wait(None).unwrap());
        bell.ring();
        assert_eq!(sleeper.join().unwrap(), Wake::Rung);
    });
}

#[test]
fn wait_is_true_only_with_a_completion_and_consumes_none() {
    let Fixture { mock, pool, mut completions, mut queue_pair, .. } = fixture(2);
    completions.bell().ring();
    assert!(!completions.wait(Duration::from_millis(1)).unwrap());
    send(&mut queue_pair, &pool, [0]);
    mock.state().finish_sends();
    assert!(completions.wait(Duration::MAX).unwrap() && completions.wait(None).unwrap());
    assert_eq!(outcomes(&mut completions), [(0, DONE)]);
}

#[test]
fn a_device_that_cannot_be_polled_fails_the_wait() {
    let Fixture { mock, mut completions, .. } = fixture(1);
    mock.state().fail_poll = true;
    assert_eq!(outcomes(&mut completions), []);
    assert!(matches!(completions.wait(None), Err(Error::Device { .. })));
}

#[test]
fn a_queue_grows_while_it_is_in_use_and_keeps_its_size_if_the_device_refuses() {
    let Fixture { mock, domain, pool, mut completions, mut queue_pair } = fixture(2);
    send(&mut queue_pair, &pool, [0]);
    mock.state().finish_sends();
    assert!(QueuePair::new(&domain, &mut completions, &sizes(4)).is_err());
    completions.grow(12).unwrap();
    assert_eq!((completions.free_entries(), mock.state().queue_entries), (8, 24));
    let _second = QueuePair::new(&domain, &mut completions, &sizes(4)).unwrap();
    assert_eq!(outcomes(&mut completions), [(0, DONE)]);

    // The two probes need their entries too.
    assert!(matches!(completions.grow(1023), Err(Error::OutOfRange { most: 1022, .. })));
    mock.state().fail_create = Some((backend::Object::CompletionQueue, rustix::io::Errno::NOSYS));
    assert!(matches!(completions.grow(13), Err(Error::Unsupported(_))));
    assert_eq!((completions.grow(1).is_ok(), completions.entries()), (true, 12));
}

#[test]
fn an_end_wakes_the_sleeper_and_follows_the_completions_before_it() {
    let Fixture { mock, pool, mut completions, mut queue_pair, .. } = fixture(2);
    let keepalive = queue_pair.control().watch(|_| ()).unwrap();
    send(&mut queue_pair, &pool, [0]);
    mock.state().finish_sends();
    keepalive.report_end(Some(std::io::ErrorKind::TimedOut.into()));
    assert_eq!(look(&completions.bell()), Wake::Rung);
    assert!(completions.next_end().is_none());
    assert_eq!(outcomes(&mut completions), [(0, DONE)]);
    assert!(!completions.wait(Duration::ZERO).unwrap() && completions.wait_any(None).unwrap());
    let end = completions.next_end().unwrap();
    assert_eq!((end.qpn, end.cause.is_some()), (queue_pair.number(), true));
    assert!(completions.next_end().is_none());

    keepalive.report_end(None);
    drop((keepalive, queue_pair));
    assert!(completions.next_end().is_none(), "its number may be another's by now");
}
