//! Resends, deadlines and the queue.

use std::collections::HashSet;
use std::task::Poll;
use std::time::Duration;

use ibcm_mad::sa::Status;
use ibcm_sa_client::SaError;

use crate::fixture::*;

#[test]
fn resends_back_off_each_with_its_own_id_until_the_deadline() {
    let mut fixture = Fixture::new();
    let (start, first) = (fixture.now, fixture.request(to(3)));
    let (mut ids, mut pauses) = (HashSet::from([first.mad.transaction_id]), Vec::new());
    while fixture.wants_port_polled() {
        pauses.push(fixture.tick());
        fixture.sent().iter().for_each(|sent| assert!(ids.insert(sent.mad.transaction_id)));
    }
    assert_eq!((fixture.outcome(), fixture.now - start), (Err(SaError::TimedOut), TIMEOUT));
    assert!((ms(375)..ms(625)).contains(&pauses[0]));
    let steady = &pauses[3..pauses.len() - 1];
    assert!(steady.iter().all(|pause| (ms(1200)..=ms(2000)).contains(pause)), "{pauses:?}");
    assert_ne!(steady[0], steady[1]);
    assert_eq!((ids.len(), fixture.next_deadline()), (pauses.len(), None));
}

#[test]
fn a_late_answer_to_the_first_attempt_counts() {
    let mut fixture = Fixture::new();
    let first = fixture.request(to(3));
    fixture.pass(ms(5000));
    fixture.deliver(&first.echo(Status::Success));
    assert!(fixture.counters().resent > 2 && fixture.outcome().is_ok());
}

#[test]
fn each_waiter_has_its_own_deadline() {
    let mut fixture = Fixture::new();
    let first = fixture.request(to(3));
    fixture.pass(TIMEOUT / 2);
    assert!(fixture.ask(to(3), 1).is_pending());
    fixture.pass(TIMEOUT / 2);
    assert_eq!(fixture.answers(), [(0, Err(SaError::TimedOut))]);
    fixture.deliver(&first.echo(Status::Success));
    fixture.pass(TIMEOUT);
    assert!(matches!(fixture.answers()[..], [(1, Ok(_))]));
}

#[test]
fn a_busy_sa_gets_a_pause_from_its_answer_on() {
    for status in [Status::Busy, Status::NoResources] {
        let mut fixture = Fixture::new();
        let first = fixture.request(to(3));
        fixture.pass(ms(370));
        fixture.deliver(&first.echo(status));
        assert!(fixture.sent().is_empty() && fixture.tick() >= ms(375));
        let response = fixture.one().echo(Status::Success);
        fixture.deliver(&response);
        assert!(fixture.outcome().is_ok());
    }
}

#[test]
fn an_sa_that_stays_out_of_resources_is_blamed_even_in_the_queue() {
    let mut fixture = Fixture::with(|settings| settings.max_outstanding = 1);
    assert!(fixture.ask(to(3), 0).is_pending() && fixture.ask(to(4), 1).is_pending());
    while fixture.wants_port_polled() {
        fixture.sent().iter().for_each(|sent| fixture.deliver(&sent.echo(Status::NoResources)));
        fixture.tick();
    }
    assert_eq!(fixture.answers(), [0, 1].map(|waiter| (waiter, Err(SaError::NoResources))));
}

#[test]
fn the_queue_is_bounded_and_served_in_order() {
    let mut fixture =
        Fixture::with(|settings| (settings.max_outstanding, settings.max_waiting) = (1, 3));
    (1..=3).rev().for_each(|number| assert!(fixture.ask(to(number), 0).is_pending()));
    assert_eq!(fixture.ask(to(4), 0), Poll::Ready(Err(SaError::QueueFull(3))));
    for number in (1..=3).rev() {
        let sent = fixture.one();
        assert_eq!(sent.path().path.destination, host(number));
        fixture.deliver(&sent.echo(Status::Success));
    }
    fixture.request(to(4));
}

#[test]
fn extreme_settings_still_work() {
    for (count, time) in [(0, Duration::ZERO), (usize::MAX, Duration::MAX)] {
        let mut fixture = Fixture::with(|settings| {
            (settings.max_outstanding, settings.max_cached) = (count, count);
            (settings.first_resend_interval, settings.max_resend_interval) = (time, time);
            settings.cache_lifetime = time;
        });
        let first = fixture.request(to(3));
        fixture.pass(ms(3000));
        fixture.deliver(&first.echo(Status::Success));
        assert!(fixture.outcome().is_ok());
    }
}
