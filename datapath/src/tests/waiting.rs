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
