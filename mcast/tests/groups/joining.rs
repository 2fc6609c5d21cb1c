use std::task::Poll;
use std::time::Duration;

use ibcm_mad::Pkey;
use ibcm_mcast::{GroupAddress, GroupError, Join};
use ibcm_sa_client::{MemberMethod, SaError};

use crate::fixture::{Fixture, TIMEOUT, full, sender};
use crate::sa::BROADCAST_QKEY;

const GROUP: &str = "239.1.2.3";

#[test]
fn users_share_one_membership_for_each_state() {
    let mut fixture = Fixture::new();
    (0..6).for_each(|user| fixture.start(user, Join { send_only: user >= 3, ..full(GROUP) }));
    fixture.run(TIMEOUT);
    let group = fixture.group(0);
    assert!((0..6).all(|user| fixture.group(user) == group));
    assert_eq!((group.qkey, group.address.lid), (BROADCAST_QKEY, group.lid));
    assert_eq!(group.address.global.unwrap().gid, group.gid);
    for (user, states) in [(3, 9), (4, 9), (5, 1), (0, 1), (1, 1)] {
        fixture.leave(user);
        fixture.run(TIMEOUT);
        assert_eq!(fixture.sa.states(), [states]);
    }
    fixture.leave(2);
    fixture.assert_nothing_is_left();
    assert_eq!(fixture.calls.len(), 5);
}

#[test]
fn a_spared_group_is_never_left_and_can_be_joined_again() {
    let mut fixture = Fixture::new();
    fixture.port = fixture.port.staying_in(|_, group| group.0[15] == 3);
    for round in 0..2 {
        let spared = fixture.join(0, full(GROUP)).unwrap().gid;
        fixture.join(1, sender(GROUP)).unwrap();
        let other = fixture.join(2, full("239.1.2.4")).unwrap().gid;
        match round {
            0 => (0..3).for_each(|user| fixture.leave(user)),
            _ => fixture.port.shut_down(fixture.now),
        }
        fixture.run(TIMEOUT);
        assert_eq!(fixture.sa.states(), [9]);
        assert!(fixture.sa.groups.contains_key(&spared) && !fixture.sa.groups.contains_key(&other));
        assert!(fixture.port.is_idle());
    }
}

#[test]
fn a_sender_that_outlasts_the_full_members_keeps_its_group() {
    let mut fixture = Fixture::new();
    let group = fixture.join(0, full(GROUP)).unwrap();
    fixture.join(1, sender(GROUP)).unwrap();
    fixture.leave(0);
    fixture.run(TIMEOUT);
    assert_eq!((fixture.group(1), fixture.sa.states()), (group, vec![9]));
    fixture.leave(1);
    fixture.assert_nothing_is_left();
}

#[test]
fn each_wildcard_gets_a_group_that_others_can_name() {
    let mut fixture = Fixture::new();
    let group = fixture.join(0, full("0.0.0.0")).unwrap();
    assert_ne!(fixture.join(1, full("::")).unwrap().gid, group.gid);
    let by_name = Join { address: GroupAddress::Gid(group.gid), ..full(GROUP) };
    assert_eq!((fixture.join(2, by_name), fixture.calls.len()), (Ok(group), 3));
    for other in [Join { qkey: Some(7), ..by_name }, Join { pkey: Pkey(0x8001), ..by_name }] {
        for send_only in [false, true] {
            let error = fixture.join(3, Join { send_only, ..other }).unwrap_err();
            assert!(error.to_string().contains("refused"));
        }
    }
    (0..2).for_each(|user| fixture.leave(user));
    fixture.run(TIMEOUT);
    assert_eq!(fixture.group(2), group);
    fixture.leave(2);
    fixture.assert_nothing_is_left();
}

#[test]
fn a_join_that_is_cancelled_at_any_moment_is_left() {
    for (milliseconds, address) in (0..90).flat_map(|ms| [(ms, GROUP), (ms, "::")]) {
        let mut fixture = Fixture::new();
        fixture.start(0, full(address));
        fixture.run(Duration::from_millis(milliseconds));
        fixture.leave(0);
        assert_eq!(fixture.join(0, Join { qkey: Some(7), ..full(address) }).unwrap().qkey, 7);
        fixture.leave(0);
        fixture.assert_nothing_is_left();
    }
}

#[test]
fn leaving_withdraws_a_queued_event() {
    let mut fixture = Fixture::new();
    fixture.join(0, full(GROUP)).unwrap();
    fixture.start(1, full(GROUP));
    fixture.start(2, full("10.0.0.1"));
    (1..3).for_each(|user| fixture.leave(user));
    assert_eq!(fixture.port.poll_event(), None);
}

#[test]
fn a_join_that_timed_out_is_left_but_not_for_ever() {
    let mut fixture = Fixture::new();
    fixture.join(0, full("255.255.255.255")).unwrap();
    fixture.lost_answers = 100;
    assert_eq!(fixture.join(1, full(GROUP)), Err(SaError::TimedOut.into()));
    fixture.leave(0);
    fixture.assert_nothing_is_left();
    assert_eq!(fixture.calls.iter().filter(|call| call.method == MemberMethod::Delete).count(), 6);
}

#[test]
fn a_full_sa_says_so_and_other_groups_carry_on() {
    let mut fixture = Fixture::new();
    fixture.sa.capacity = 3;
    let group = fixture.join(0, full(GROUP));
    assert_eq!(fixture.join(1, full("239.1.2.4")), Err(GroupError::NoRoom));
    fixture.port.join(fixture.now, 9, &full("239.1.2.5"), fixture.now + Duration::from_secs(1));
    fixture.reported.insert(9, None);
    assert_eq!(fixture.join(2, sender(GROUP)), group);
    assert_eq!(fixture.reported[&9], Some(Err(GroupError::NoRoom)));
    (0..3).for_each(|user| fixture.leave(user));
    fixture.assert_nothing_is_left();
}

#[test]
fn senders_join_an_old_sa_in_full() {
    let mut fixture = Fixture::new();
    fixture.sa.knows_send_only = false;
    assert_eq!(fixture.join(0, sender(GROUP)).unwrap(), fixture.join(1, full(GROUP)).unwrap());
    fixture.leave(1);
    fixture.run(TIMEOUT);
    assert_eq!(fixture.sa.states(), [1]);
    fixture.leave(0);
    fixture.assert_nothing_is_left();
}

#[test]
fn every_asker_sees_the_broadcast_group_or_its_absence() {
    let mut fixture = Fixture::new();
    let deadlines = [fixture.now + TIMEOUT, fixture.now + TIMEOUT, fixture.now + TIMEOUT / 2];
    let ask = |fixture: &mut Fixture, pkey| {
        deadlines.map(|by| fixture.port.broadcast(fixture.now, Pkey(pkey), by))
    };
    assert!([1, 2].iter().flat_map(|&pkey| ask(&mut fixture, pkey)).all(|poll| poll.is_pending()));
    fixture.run(Duration::from_secs(1));
    let missing = GroupError::NoBroadcastGroup(Pkey(0x8002));
    assert!(ask(&mut fixture, 2).iter().all(|poll| *poll == Poll::Ready(Err(missing.clone()))));
    assert!(
        ask(&mut fixture, 1).iter().all(|p| matches!(p, Poll::Ready(Ok(g)) if g.lid.0 == 0xc001))
    );
    assert_eq!(fixture.calls.len(), 2);
    assert_eq!(fixture.join(0, Join { pkey: Pkey(2), ..full(GROUP) }), Err(missing));
    fixture.assert_nothing_is_left();
}

#[test]
fn an_unanswered_lookup_ends_at_the_deadline() {
    let mut fixture = Fixture::new();
    fixture.lost_requests = 100;
    let deadline = fixture.now + TIMEOUT;
    assert!(fixture.port.broadcast(fixture.now, Pkey::DEFAULT, deadline).is_pending());
    assert_eq!(fixture.join(0, full(GROUP)), Err(SaError::TimedOut.into()));
    let outcome = fixture.port.broadcast(fixture.now, Pkey::DEFAULT, deadline);
    assert_eq!(outcome, Poll::Ready(Err(SaError::TimedOut.into())));
    fixture.assert_nothing_is_left();
}

#[test]
fn shutting_down_leaves_everything_and_fails_joins() {
    let mut fixture = Fixture::new();
    fixture.join(0, full(GROUP)).unwrap();
    fixture.start(1, sender("::"));
    fixture.port.shut_down(fixture.now);
    fixture.run(Duration::from_millis(100));
    assert!(fixture.port.is_idle());
    assert_eq!(fixture.reported[&1], Some(Err(SaError::ShutDown.into())));
    assert_eq!(fixture.join(2, full(GROUP)), Err(SaError::ShutDown.into()));
    fixture.assert_nothing_is_left();
}
