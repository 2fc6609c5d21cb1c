//! A large job against a bad SA.

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use ibcm_mad::sa::{Records, Status};
use ibcm_sa_client::{Answer, Settings};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::fixture::*;

#[test]
fn ten_thousand_destinations_resolve_against_a_slow_and_lossy_sa_never_above_the_cap() {
    const DESTINATIONS: u16 = 10_000;
    let (mut fixture, mut random) = (Fixture::subscribing(), StdRng::seed_from_u64(1));
    let start = fixture.now;
    for number in 1..=DESTINATIONS {
        let deadline = start + Duration::from_secs(600);
        assert!(fixture.paths(start, &to(number), deadline, number.into()).is_pending());
    }
    // The SA serves one request at a time, and stalls now and then, so resends overtake answers.
    let (mut backlog, mut free_at) = (VecDeque::new(), start);
    let (mut open, mut resolved, mut max_open) = (HashSet::new(), HashSet::new(), 0);
    while resolved.len() < DESTINATIONS.into() {
        for sent in fixture.sent() {
            if let Records::Paths(paths) = &sent.mad.records {
                open.insert(paths[0].path.destination);
            }
            if !random.random_ratio(1, 3) {
                let work = if random.random_ratio(1, 500) { ms(1500) } else { ms(10) };
                free_at = free_at.max(fixture.now) + work;
                backlog.push_back((free_at, sent.echo(Status::Success)));
            }
        }
        max_open = max_open.max(open.len());
        if backlog.front().is_some_and(|(due, _)| Some(*due) <= fixture.next_deadline()) {
            let (due, response) = backlog.pop_front().unwrap();
            fixture.now = due;
            fixture.deliver(&response);
        } else {
            fixture.tick();
        }
        for (number, outcome) in fixture.answers() {
            let Ok(Answer::Paths(paths)) = outcome else { panic!("{number}: {outcome:?}") };
            assert_eq!(paths[0].path.destination, host(number as u16));
            assert!(open.remove(&paths[0].path.destination) && resolved.insert(number));
        }
    }
    let counters = fixture.counters();
    assert_eq!(max_open, Settings::default().max_outstanding);
    assert_eq!(counters.path_queries, DESTINATIONS.into());
    assert!(counters.dropped > 0, "some answers came twice");
    assert!((15_000..25_000).contains(&counters.sent), "{counters:?}");
}

#[test]
fn thousands_share_their_queries_and_each_gets_a_route_or_one_error() {
    const DESTINATIONS: u32 = 500;
    const WAITERS: u32 = 8 * DESTINATIONS;
    let destination = |waiter| (1 + waiter % DESTINATIONS) as u16;
    let ignored: HashSet<_> = (10..=DESTINATIONS as u16).step_by(10).map(host).collect();
    let (mut fixture, mut random) = (Fixture::new(), StdRng::seed_from_u64(2));
    let (start, deadline) = (fixture.now, fixture.now + Duration::from_secs(600));
    for waiter in 0..WAITERS {
        assert!(fixture.paths(start, &to(destination(waiter)), deadline, waiter).is_pending());
    }
    let mut ended = HashSet::new();
    while ended.len() < WAITERS as usize {
        let sent = fixture.sent();
        for sent in &sent {
            if !ignored.contains(&sent.path().path.destination) && random.random() {
                fixture.deliver(&sent.echo(Status::Success));
            }
        }
        if sent.is_empty() {
            fixture.tick();
        }
        for (waiter, outcome) in fixture.answers() {
            assert!(ended.insert(waiter) && fixture.now <= deadline);
            assert_eq!(outcome.is_err(), ignored.contains(&host(destination(waiter))));
        }
    }
    fixture.pass(TIMEOUT);
    assert!(fixture.answers().is_empty());
    assert_eq!(fixture.counters().path_queries, DESTINATIONS.into());
}
