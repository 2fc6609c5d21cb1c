//! An SA that is absent, moves, or sends us elsewhere, and a client that ends.

use std::task::Poll;

use ibcm_mad::port::MadAddress;
use ibcm_mad::sa::{ClassPortInfo, InformInfo, Redirection, Status, Trap};
use ibcm_mad::{Lid, Qpn};
use ibcm_sa_client::{Event, SaError};

use crate::fixture::*;

fn redirect(fixture: &mut Fixture, sent: &Sent, to: Redirection) {
    let info = ClassPortInfo { redirect: to, ..Default::default() };
    fixture.deliver(&sent.response(Status::Redirect, info));
}

fn lid(lid: u16) -> Redirection {
    Redirection { lid: Lid(lid), qpn: Qpn(1), ..Default::default() }
}

#[test]
fn with_no_sm_queries_wait_for_one_until_their_deadline() {
    let mut fixture = Fixture::subscribing();
    fixture.move_to(OUR_LID, None);
    assert!(fixture.ask(to(3), 0).is_pending());
    fixture.pass(TIMEOUT / 2);
    assert!(fixture.ask(to(4), 1).is_pending());
    fixture.pass(TIMEOUT / 2);
    assert_eq!((fixture.outcome(), fixture.counters().sent), (Err(SaError::NoSm), 0));
    fixture.move_to(OUR_LID, Some(1));
    let [query, _up, _down] = fixture.sent().try_into().unwrap();
    assert_eq!(query.path().path.destination, host(4));
}

#[test]
fn a_new_sm_or_lid_empties_the_cache_and_gets_the_queries_and_subscriptions() {
    for (lid, sm) in [(OUR_LID, 4), (Lid(7), 1)] {
        let mut fixture = Fixture::subscribing();
        fixture.fetch(to(3));
        let old = fixture.request(to(4));
        fixture.move_to(OUR_LID, Some(1));
        assert!(fixture.sent().is_empty() && fixture.poll_event().is_none(), "nothing has changed");

        fixture.move_to(lid, Some(sm));
        assert_eq!([fixture.poll_event(), fixture.poll_event()], [Some(Event::SmChanged), None]);
        let [query, up, down] = fixture.sent().try_into().unwrap();
        assert_eq!([query.to, up.to, down.to], [at_lid(sm); 3]);
        assert_eq!(down.mad.records, InformInfo::for_trap(Trap::PortDown, true).into());
        fixture.deliver(&old.echo(Status::Success));
        assert_eq!(fixture.answers(), []);
        fixture.deliver(&query.echo(Status::Success));
        assert!(fixture.outcome().is_ok() && fixture.ask(to(3), 0).is_pending());
    }
}

#[test]
fn a_redirect_is_followed_and_kept_until_that_place_falls_silent() {
    let mut fixture = Fixture::new();
    let first = fixture.request(to(3));
    redirect(&mut fixture, &first, Redirection { qpn: Qpn(0x42), ..lid(9) });
    let (second, elsewhere) = (fixture.one(), MadAddress { qpn: Qpn(0x42), ..at_lid(9) });
    assert_eq!((second.to, second.path()), (elsewhere, first.path()));
    fixture.deliver(&second.echo(Status::Success));
    assert!(fixture.outcome().is_ok());

    assert_eq!(fixture.request(to(4)).to, elsewhere);
    let resends = [(); 3].map(|()| (fixture.tick(), fixture.one().to).1);
    assert_eq!(resends, [elsewhere, elsewhere, at_lid(1)]);
}

#[test]
fn redirects_in_a_circle_go_at_the_pace_of_resends() {
    let mut fixture = Fixture::new();
    assert!(fixture.ask(to(3), 0).is_pending());
    while fixture.wants_port_polled() {
        match fixture.sent().pop() {
            Some(sent) => redirect(&mut fixture, &sent, lid(10 - sent.to.vector.lid.0)),
            None => _ = fixture.tick(),
        }
        assert!(fixture.counters().sent < 20);
    }
    assert_eq!(fixture.outcome(), Err(SaError::TimedOut));
}

#[test]
fn a_redirect_that_cannot_be_followed_is_an_error() {
    for nowhere in [Redirection { gid: host(9), ..lid(0) }, Redirection { qpn: Qpn(0), ..lid(9) }] {
        let mut fixture = Fixture::new();
        let first = fixture.request(to(3));
        redirect(&mut fixture, &first, nowhere);
        assert_eq!(fixture.outcome(), Err(SaError::Refused(Status::Redirect)));
    }
}

#[test]
fn shutting_down_fails_the_waiters_and_unsubscribes_once() {
    let mut fixture = Fixture::subscribing();
    fixture.fetch(to(3));
    fixture.request(to(4));
    let now = fixture.now;
    (0..2).for_each(|_| fixture.shut_down(now));
    let ends = [Trap::PortUp, Trap::PortDown].map(|trap| InformInfo::for_trap(trap, false).into());
    assert!(fixture.sent().into_iter().map(|sent| sent.mad.records).eq(ends));
    assert_eq!(fixture.outcome(), Err(SaError::ShutDown));
    assert_eq!(fixture.ask(to(3), 0), Poll::Ready(Err(SaError::ShutDown)));
    assert_eq!((fixture.next_deadline(), fixture.wants_port_polled()), (None, false));

    let mut unused = Fixture::subscribing();
    unused.shut_down(now);
    assert!(unused.sent().is_empty());
}
