//! Resends, deadlines and the queue.

use std::collections::HashSet;
use std::task::Poll;
use std::time::Duration;

use ibcm_mad::sa::Status;
use ibcm_sa_client::SaError;

use crate::rig::*;

#[test]
fn resends_back_off_each_with_its_own_id_until_the_deadline() {
    let mut rig = Rig::new();
    let (start, first) = (rig.now, rig.request(to(3)));
    let (mut ids, mut pauses) = (HashSet::from([first.mad.transaction_id]), Vec::new());
    while rig.wants_port_polled() {
        pauses.push(rig.tick());
        rig.sent().iter().for_each(|sent| assert!(ids.insert(sent.mad.transaction_id)));
    }
    assert_eq!((rig.outcome(), rig.now - start), (Err(SaError::TimedOut), PATIENCE));
    assert!((ms(375)..ms(625)).contains(&pauses[0]));
    let steady = &pauses[3..pauses.len() - 1];
    assert!(steady.iter().all(|pause| (ms(1200)..=ms(2000)).contains(pause)), "{pauses:?}");
    assert_ne!(steady[0], steady[1]);
    assert_eq!((ids.len(), rig.next_deadline()), (pauses.len(), None));
}

#[test]
fn a_late_answer_to_the_first_attempt_counts() {
    let mut rig = Rig::new();
    let first = rig.request(to(3));
    rig.pass(ms(5000));
    rig.hear(&first.echo(Status::Success));
    assert!(rig.counters().resent > 2 && rig.outcome().is_ok());
}

#[test]
fn each_waiter_has_its_own_deadline() {
    let mut rig = Rig::new();
    let first = rig.request(to(3));
    rig.pass(PATIENCE / 2);
    assert!(rig.ask(to(3), 1).is_pending());
    rig.pass(PATIENCE / 2);
    assert_eq!(rig.answers(), [(0, Err(SaError::TimedOut))]);
    rig.hear(&first.echo(Status::Success));
    rig.pass(PATIENCE);
    assert!(matches!(rig.answers()[..], [(1, Ok(_))]));
}

#[test]
fn a_busy_sa_gets_a_pause_from_its_answer_on() {
    for status in [Status::Busy, Status::NoResources] {
        let mut rig = Rig::new();
        let first = rig.request(to(3));
        rig.pass(ms(370));
        rig.hear(&first.echo(status));
        assert!(rig.sent().is_empty() && rig.tick() >= ms(375));
        let response = rig.one().echo(Status::Success);
        rig.hear(&response);
        assert!(rig.outcome().is_ok());
    }
}

#[test]
fn an_sa_that_stays_out_of_resources_is_blamed_even_in_the_queue() {
    let mut rig = Rig::with(|settings| settings.most_outstanding = 1);
    assert!(rig.ask(to(3), 0).is_pending() && rig.ask(to(4), 1).is_pending());
    while rig.wants_port_polled() {
        rig.sent().iter().for_each(|sent| rig.hear(&sent.echo(Status::NoResources)));
        rig.tick();
    }
    assert_eq!(rig.answers(), [0, 1].map(|waiter| (waiter, Err(SaError::NoResources))));
}

#[test]
fn the_queue_is_bounded_and_served_in_order() {
    let mut rig = Rig::with(|settings| (settings.most_outstanding, settings.most_waiting) = (1, 3));
    (1..=3).rev().for_each(|number| assert!(rig.ask(to(number), 0).is_pending()));
    assert_eq!(rig.ask(to(4), 0), Poll::Ready(Err(SaError::QueueFull(3))));
    for number in (1..=3).rev() {
        let sent = rig.one();
        assert_eq!(sent.path().path.destination, host(number));
        rig.hear(&sent.echo(Status::Success));
    }
    rig.request(to(4));
}

#[test]
fn extreme_settings_still_work() {
    for (count, time) in [(0, Duration::ZERO), (usize::MAX, Duration::MAX)] {
        let mut rig = Rig::with(|settings| {
            (settings.most_outstanding, settings.most_cached) = (count, count);
            (settings.first_resend, settings.longest_resend) = (time, time);
            settings.cache_lifetime = time;
        });
        let first = rig.request(to(3));
        rig.pass(ms(3000));
        rig.hear(&first.echo(Status::Success));
        assert!(rig.outcome().is_ok());
    }
}
