//! What is remembered, and for how long.

use std::task::Poll;
use std::time::Duration;

use ibcm_mad::sa::{InformInfo, Method, Notice, PathMask, Status, Trap};
use ibcm_mad::{Pkey, ServiceId};
use ibcm_sa_client::{Class, Event, PathQuery, SaError};

use crate::fixture::*;

#[test]
fn a_thousand_identical_queries_send_one_mad() {
    let mut fixture = Fixture::new();
    (0..1000).for_each(|waiter| assert!(fixture.ask(to(3), waiter).is_pending()));
    let response = fixture.one().echo(Status::Success);
    fixture.deliver(&response);
    assert!(fixture.answers().iter().filter(|(_, paths)| paths.is_ok()).map(|a| a.0).eq(0..1000));
    assert_eq!(fixture.ask(to(3), 0), Poll::Ready(Ok(1)));
    let counters = fixture.counters();
    assert_eq!((counters.sent, counters.shared, counters.cache_hits), (1, 999, 1));
}

#[test]
fn the_key_has_all_but_the_service_and_the_kind_of_a_zero_class() {
    let mut fixture = Fixture::new();
    fixture.fetch(to(3));
    let same = PathQuery { service_id: ServiceId(1), class: Class::Traffic(0), ..to(3) };
    assert!(fixture.ask(same, 0).is_ready());
    fixture.fetch(PathQuery { source: host(1), ..to(3) });
    fixture.fetch(PathQuery { pkey: Pkey::DEFAULT, ..to(3) });
    fixture.fetch(PathQuery { class: Class::Traffic(1), ..to(3) });
    fixture.fetch(PathQuery { all: true, ..to(3) });
}

#[test]
fn each_service_can_have_its_own_path() {
    let mut fixture = Fixture::with(|settings| settings.key_by_service = true);
    fixture.fetch(to(3));
    let sent = fixture.request(PathQuery { service_id: ServiceId(1), ..to(3) });
    assert!(PathMask::from_bits_retain(sent.mad.mask).contains(PathMask::SERVICE_ID));
    assert_eq!(sent.path().service_id, ServiceId(1));
}

#[test]
fn paths_expire_at_different_times_within_their_lifetime() {
    let mut fixture = Fixture::new();
    (1..=100).for_each(|number| fixture.fetch(to(number)));
    let pauses: Vec<_> = (0..100).map(|_| fixture.tick()).collect();
    assert!(pauses[0] >= Duration::from_secs(225));
    assert!(pauses.iter().sum::<Duration>() <= Duration::from_secs(300));
    assert!(!fixture.wants_port_polled());
    fixture.fetch(to(1));
    assert!(fixture.wants_port_polled());
    fixture.now += Duration::from_secs(300);
    assert!(fixture.ask(to(1), 0).is_pending(), "even if no timer has fired");
}

#[test]
fn a_failure_is_remembered_for_half_a_second() {
    let mut fixture = Fixture::new();
    let response = fixture.request(to(3)).echo(Status::InvalidGid);
    fixture.deliver(&response);
    assert_eq!(fixture.ask(to(3), 0), Poll::Ready(Err(SaError::UnknownGid(host(3)))));
    fixture.pass(ms(500));
    fixture.request(to(3));
}

#[test]
fn a_full_cache_drops_its_oldest() {
    let mut fixture = Fixture::with(|settings| settings.max_cached = 2);
    for number in 1..=3 {
        fixture.fetch(to(number));
        fixture.pass(Duration::from_secs(80));
    }
    assert_eq!([1, 2, 3].map(|number| fixture.ask(to(number), 0).is_ready()), [false, true, true]);
}

#[test]
fn forgetting_spares_newer_paths_and_other_ports() {
    let mut fixture = Fixture::new();
    let (table, newer) =
        (PathQuery { all: true, ..to(3) }, PathQuery { pkey: Pkey::DEFAULT, ..to(3) });
    [to(2), to(3), table, to(4)].into_iter().for_each(|query| fixture.fetch(query));
    fixture.pass(ms(1));
    fixture.fetch(newer);
    let now = fixture.now;
    fixture.invalidate_paths(host(3), now);
    let kept = [to(2), to(3), table, newer, to(4)].map(|query| fixture.ask(query, 0).is_ready());
    assert_eq!(kept, [true, false, false, true, true]);
}

#[test]
fn the_first_query_goes_ahead_of_the_subscriptions_which_take_no_slot() {
    let mut fixture =
        Fixture::with(|settings| (settings.subscribe, settings.max_outstanding) = (true, 1));
    assert!(!fixture.wants_port_polled());
    assert!(fixture.ask(to(3), 0).is_pending() && fixture.ask(to(4), 1).is_pending());
    let [query, up, down] = fixture.sent().try_into().unwrap();
    assert_eq!(up.mad.records, InformInfo::for_trap(Trap::PortUp, true).into());
    assert_eq!(down.mad.records, InformInfo::for_trap(Trap::PortDown, true).into());
    fixture.deliver(&query.echo(Status::Success));
    assert_eq!(fixture.one().path().path.destination, host(4));
}

#[test]
fn a_query_renews_subscriptions_that_went_unanswered_or_are_old() {
    let mut fixture = Fixture::subscribing();
    let mads_for_a_query_after = |fixture: &mut Fixture, seconds, number| {
        fixture.pass(Duration::from_secs(seconds));
        let (_, _, before) = (fixture.sent(), fixture.answers(), fixture.counters().sent);
        fixture.fetch(to(number));
        fixture.counters().sent - before
    };
    assert!(fixture.ask(to(1), 0).is_pending());
    assert_eq!(mads_for_a_query_after(&mut fixture, 30, 2), 3);
    assert_eq!(mads_for_a_query_after(&mut fixture, 599, 3), 1);
    assert_eq!(mads_for_a_query_after(&mut fixture, 1, 4), 3);
}

#[test]
fn a_port_trap_is_answered_and_drops_that_ports_paths() {
    for (trap, kept) in [(Trap::PortUp, false), (Trap::PortDown, false), (Trap::GroupDeleted, true)]
    {
        let mut fixture = Fixture::subscribing();
        (3..=4).for_each(|number| fixture.fetch(to(number)));
        fixture.report(1, trap, host(3));
        let Sent { to: sa, mad } = fixture.one();
        assert_eq!((sa, mad.method), (at_lid(1), Method::ReportResponse));
        assert_eq!(mad.transaction_id, 0x55 << 32 | 9);
        assert_eq!(fixture.poll_event(), Some(Event::Notice(Notice::about(trap, host(3)))));
        assert_eq!([3, 4].map(|number| fixture.ask(to(number), 0).is_ready()), [kept, true]);
    }
}

#[test]
fn an_answer_that_a_trap_overtook_is_not_cached() {
    let mut fixture = Fixture::new();
    let response = fixture.request(to(3)).echo(Status::Success);
    fixture.report(1, Trap::PortDown, host(3));
    fixture.deliver(&response);
    assert!(fixture.outcome().is_ok() && fixture.ask(to(3), 0).is_pending());
}

#[test]
fn a_report_from_another_port_is_dropped() {
    let mut fixture = Fixture::subscribing();
    fixture.fetch(to(3));
    fixture.report(9, Trap::PortDown, host(3));
    assert!(
        fixture.sent().is_empty()
            && fixture.poll_event().is_none()
            && fixture.ask(to(3), 0).is_ready()
    );
}

#[test]
fn unread_notices_are_bounded_and_crowd_out_no_change_of_sm() {
    let mut fixture = Fixture::new();
    (0..1030).for_each(|number| fixture.report(1, Trap::PortUp, host(number)));
    fixture.move_to(OUR_LID, Some(4));
    let events: Vec<_> = std::iter::from_fn(|| fixture.poll_event()).collect();
    assert_eq!(
        (events[0], events.len(), fixture.counters().lost_events),
        (Event::SmChanged, 1025, 6)
    );
}
