//! An SA that is absent, moves, or sends us elsewhere, and a client that ends.

use std::task::Poll;

use ibcm_mad::port::MadAddress;
use ibcm_mad::sa::{ClassPortInfo, InformInfo, Redirection, Status, Trap};
use ibcm_mad::{Lid, Qpn};
use ibcm_sa_client::{Event, SaError};

use crate::rig::*;

fn redirect(rig: &mut Rig, sent: &Sent, to: Redirection) {
    let info = ClassPortInfo { redirect: to, ..Default::default() };
    rig.hear(&sent.response(Status::Redirect, info));
}

fn lid(lid: u16) -> Redirection {
    Redirection { lid: Lid(lid), qpn: Qpn(1), ..Default::default() }
}

#[test]
fn with_no_sm_queries_wait_for_one_until_their_deadline() {
    let mut rig = Rig::subscribing();
    rig.move_to(OUR_LID, None);
    assert!(rig.ask(to(3), 0).is_pending());
    rig.pass(PATIENCE / 2);
    assert!(rig.ask(to(4), 1).is_pending());
    rig.pass(PATIENCE / 2);
    assert_eq!((rig.outcome(), rig.counters().sent), (Err(SaError::NoSm), 0));
    rig.move_to(OUR_LID, Some(1));
    let [query, _up, _down] = rig.sent().try_into().unwrap();
    assert_eq!(query.path().path.destination, host(4));
}

#[test]
fn a_new_sm_or_lid_empties_the_cache_and_gets_the_queries_and_subscriptions() {
    for (lid, sm) in [(OUR_LID, 4), (Lid(7), 1)] {
        let mut rig = Rig::subscribing();
        rig.fetch(to(3));
        let old = rig.request(to(4));
        rig.move_to(OUR_LID, Some(1));
        assert!(rig.sent().is_empty() && rig.poll_event().is_none(), "nothing has changed");

        rig.move_to(lid, Some(sm));
        assert_eq!([rig.poll_event(), rig.poll_event()], [Some(Event::SmChanged), None]);
        let [query, up, down] = rig.sent().try_into().unwrap();
        assert_eq!([query.to, up.to, down.to], [at_lid(sm); 3]);
        assert_eq!(down.mad.records, InformInfo::for_trap(Trap::PortDown, true).into());
        rig.hear(&old.echo(Status::Success));
        assert_eq!(rig.answers(), []);
        rig.hear(&query.echo(Status::Success));
        assert!(rig.outcome().is_ok() && rig.ask(to(3), 0).is_pending());
    }
}

#[test]
fn a_redirect_is_followed_and_kept_until_that_place_falls_silent() {
    let mut rig = Rig::new();
    let first = rig.request(to(3));
    redirect(&mut rig, &first, Redirection { qpn: Qpn(0x42), ..lid(9) });
    let (second, elsewhere) = (rig.one(), MadAddress { qpn: Qpn(0x42), ..at_lid(9) });
    assert_eq!((second.to, second.path()), (elsewhere, first.path()));
    rig.hear(&second.echo(Status::Success));
    assert!(rig.outcome().is_ok());

    assert_eq!(rig.request(to(4)).to, elsewhere);
    let resends = [(); 3].map(|()| (rig.tick(), rig.one().to).1);
    assert_eq!(resends, [elsewhere, elsewhere, at_lid(1)]);
}

#[test]
fn redirects_in_a_circle_go_at_the_pace_of_resends() {
    let mut rig = Rig::new();
    assert!(rig.ask(to(3), 0).is_pending());
    while rig.wants_port_polled() {
        match rig.sent().pop() {
            Some(sent) => redirect(&mut rig, &sent, lid(10 - sent.to.vector.lid.0)),
            None => _ = rig.tick(),
        }
        assert!(rig.counters().sent < 20);
    }
    assert_eq!(rig.outcome(), Err(SaError::TimedOut));
}

#[test]
fn a_redirect_that_cannot_be_followed_is_an_error() {
    for nowhere in [Redirection { gid: host(9), ..lid(0) }, Redirection { qpn: Qpn(0), ..lid(9) }] {
        let mut rig = Rig::new();
        let first = rig.request(to(3));
        redirect(&mut rig, &first, nowhere);
        assert_eq!(rig.outcome(), Err(SaError::Refused(Status::Redirect)));
    }
}

#[test]
fn shutting_down_fails_the_waiters_and_unsubscribes_once() {
    let mut rig = Rig::subscribing();
    rig.fetch(to(3));
    rig.request(to(4));
    let now = rig.now;
    (0..2).for_each(|_| rig.shut_down(now));
    let ends = [Trap::PortUp, Trap::PortDown].map(|trap| InformInfo::for_trap(trap, false).into());
    assert!(rig.sent().into_iter().map(|sent| sent.mad.records).eq(ends));
    assert_eq!(rig.outcome(), Err(SaError::ShutDown));
    assert_eq!(rig.ask(to(3), 0), Poll::Ready(Err(SaError::ShutDown)));
    assert_eq!((rig.next_deadline(), rig.wants_port_polled()), (None, false));

    let mut unused = Rig::subscribing();
    unused.shut_down(now);
    assert!(unused.sent().is_empty());
}
