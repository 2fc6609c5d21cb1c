//! What is remembered, and for how long.

use std::task::Poll;
use std::time::Duration;

use ibcm_mad::sa::{InformInfo, Method, Notice, PathMask, Status, Trap};
use ibcm_mad::{Pkey, ServiceId};
use ibcm_sa_client::{Class, Event, PathQuery, SaError};

use crate::rig::*;

#[test]
fn a_thousand_identical_queries_send_one_mad() {
    let mut rig = Rig::new();
    (0..1000).for_each(|waiter| assert!(rig.ask(to(3), waiter).is_pending()));
    let response = rig.one().echo(Status::Success);
    rig.hear(&response);
    assert!(rig.answers().iter().filter(|(_, paths)| paths.is_ok()).map(|a| a.0).eq(0..1000));
    assert_eq!(rig.ask(to(3), 0), Poll::Ready(Ok(1)));
    let counters = rig.counters();
    assert_eq!((counters.sent, counters.shared, counters.cache_hits), (1, 999, 1));
}

#[test]
fn the_key_has_all_but_the_service_and_the_kind_of_a_zero_class() {
    let mut rig = Rig::new();
    rig.fetch(to(3));
    let same = PathQuery { service_id: ServiceId(1), class: Class::Traffic(0), ..to(3) };
    assert!(rig.ask(same, 0).is_ready());
    rig.fetch(PathQuery { source: host(1), ..to(3) });
    rig.fetch(PathQuery { pkey: Pkey::DEFAULT, ..to(3) });
    rig.fetch(PathQuery { class: Class::Traffic(1), ..to(3) });
    rig.fetch(PathQuery { all: true, ..to(3) });
}

#[test]
fn each_service_can_have_its_own_path() {
    let mut rig = Rig::with(|settings| settings.key_by_service = true);
    rig.fetch(to(3));
    let sent = rig.request(PathQuery { service_id: ServiceId(1), ..to(3) });
    assert!(PathMask::from_bits_retain(sent.mad.mask).contains(PathMask::SERVICE_ID));
    assert_eq!(sent.path().service_id, ServiceId(1));
}

#[test]
fn paths_expire_at_different_times_within_their_lifetime() {
    let mut rig = Rig::new();
    (1..=100).for_each(|number| rig.fetch(to(number)));
    let pauses: Vec<_> = (0..100).map(|_| rig.tick()).collect();
    assert!(pauses[0] >= Duration::from_secs(225));
    assert!(pauses.iter().sum::<Duration>() <= Duration::from_secs(300));
    assert!(!rig.wants_port_polled());
    rig.fetch(to(1));
    assert!(rig.wants_port_polled());
    rig.now += Duration::from_secs(300);
    assert!(rig.ask(to(1), 0).is_pending(), "even if no timer has fired");
}

#[test]
fn a_failure_is_remembered_for_half_a_second() {
    let mut rig = Rig::new();
    let response = rig.request(to(3)).echo(Status::InvalidGid);
    rig.hear(&response);
    assert_eq!(rig.ask(to(3), 0), Poll::Ready(Err(SaError::UnknownGid(host(3)))));
    rig.pass(ms(500));
    rig.request(to(3));
}

#[test]
fn a_full_cache_drops_its_oldest() {
    let mut rig = Rig::with(|settings| settings.most_cached = 2);
    for number in 1..=3 {
        rig.fetch(to(number));
        rig.pass(Duration::from_secs(80));
    }
    assert_eq!([1, 2, 3].map(|number| rig.ask(to(number), 0).is_ready()), [false, true, true]);
}

#[test]
fn forgetting_spares_newer_paths_and_other_ports() {
    let mut rig = Rig::new();
    let (table, newer) =
        (PathQuery { all: true, ..to(3) }, PathQuery { pkey: Pkey::DEFAULT, ..to(3) });
    [to(2), to(3), table, to(4)].into_iter().for_each(|query| rig.fetch(query));
    rig.pass(ms(1));
    rig.fetch(newer);
    let now = rig.now;
    rig.forget_paths(host(3), now);
    let kept = [to(2), to(3), table, newer, to(4)].map(|query| rig.ask(query, 0).is_ready());
    assert_eq!(kept, [true, false, false, true, true]);
}

#[test]
fn the_first_query_goes_ahead_of_the_subscriptions_which_take_no_slot() {
    let mut rig = Rig::with(|settings| (settings.subscribe, settings.most_outstanding) = (true, 1));
    assert!(!rig.wants_port_polled());
    assert!(rig.ask(to(3), 0).is_pending() && rig.ask(to(4), 1).is_pending());
    let [query, up, down] = rig.sent().try_into().unwrap();
    assert_eq!(up.mad.records, InformInfo::for_trap(Trap::PortUp, true).into());
    assert_eq!(down.mad.records, InformInfo::for_trap(Trap::PortDown, true).into());
    rig.hear(&query.echo(Status::Success));
    assert_eq!(rig.one().path().path.destination, host(4));
}

#[test]
fn a_query_renews_subscriptions_that_went_unanswered_or_are_old() {
    let mut rig = Rig::subscribing();
    let mads_for_a_query_after = |rig: &mut Rig, seconds, number| {
        rig.pass(Duration::from_secs(seconds));
        let (_, _, before) = (rig.sent(), rig.answers(), rig.counters().sent);
        rig.fetch(to(number));
        rig.counters().sent - before
    };
    assert!(rig.ask(to(1), 0).is_pending());
    assert_eq!(mads_for_a_query_after(&mut rig, 30, 2), 3);
    assert_eq!(mads_for_a_query_after(&mut rig, 599, 3), 1);
    assert_eq!(mads_for_a_query_after(&mut rig, 1, 4), 3);
}

#[test]
fn a_port_trap_is_answered_and_drops_that_ports_paths() {
    for (trap, kept) in [(Trap::PortUp, false), (Trap::PortDown, false), (Trap::GroupDeleted, true)]
    {
        let mut rig = Rig::subscribing();
        (3..=4).for_each(|number| rig.fetch(to(number)));
        rig.report(1, trap, host(3));
        let Sent { to: sa, mad } = rig.one();
        assert_eq!((sa, mad.method), (at_lid(1), Method::ReportResponse));
        assert_eq!(mad.transaction_id, 0x55 << 32 | 9);
        assert_eq!(rig.poll_event(), Some(Event::Notice(Notice::about(trap, host(3)))));
        assert_eq!([3, 4].map(|number| rig.ask(to(number), 0).is_ready()), [kept, true]);
    }
}

#[test]
fn an_answer_that_a_trap_overtook_is_not_cached() {
    let mut rig = Rig::new();
    let response = rig.request(to(3)).echo(Status::Success);
    rig.report(1, Trap::PortDown, host(3));
    rig.hear(&response);
    assert!(rig.outcome().is_ok() && rig.ask(to(3), 0).is_pending());
}

#[test]
fn a_report_from_another_port_is_dropped() {
    let mut rig = Rig::subscribing();
    rig.fetch(to(3));
    rig.report(9, Trap::PortDown, host(3));
    assert!(rig.sent().is_empty() && rig.poll_event().is_none() && rig.ask(to(3), 0).is_ready());
}

#[test]
fn unread_notices_are_bounded_and_crowd_out_no_change_of_sm() {
    let mut rig = Rig::new();
    (0..1030).for_each(|number| rig.report(1, Trap::PortUp, host(number)));
    rig.move_to(OUR_LID, Some(4));
    let events: Vec<_> = std::iter::from_fn(|| rig.poll_event()).collect();
    assert_eq!((events[0], events.len(), rig.counters().lost_events), (Event::SmChanged, 1025, 6));
}
