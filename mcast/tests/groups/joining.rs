use std::task::Poll;
use std::time::Duration;

use ibcm_mad::Pkey;
use ibcm_mcast::{GroupAddress, GroupError, Join};
use ibcm_sa_client::{MemberMethod, SaError};

use crate::rig::{PATIENCE, Rig, full, sender};
use crate::sa::BROADCAST_QKEY;

const GROUP: &str = "239.1.2.3";

#[test]
fn users_share_one_membership_for_each_state() {
    let mut rig = Rig::new();
    (0..6).for_each(|who| rig.start(who, Join { send_only: who >= 3, ..full(GROUP) }));
    rig.run(PATIENCE);
    let group = rig.group(0);
    assert!((0..6).all(|who| rig.group(who) == group));
    assert_eq!((group.qkey, group.address.lid), (BROADCAST_QKEY, group.lid));
    assert_eq!(group.address.global.unwrap().gid, group.gid);
    for (who, states) in [(3, 9), (4, 9), (5, 1), (0, 1), (1, 1)] {
        rig.leave(who);
        rig.run(PATIENCE);
        assert_eq!(rig.sa.states(), [states]);
    }
    rig.leave(2);
    rig.assert_nothing_is_left();
    assert_eq!(rig.calls.len(), 5);
}

#[test]
fn a_spared_group_is_never_left_and_can_be_joined_again() {
    let mut rig = Rig::new();
    rig.port = rig.port.sparing(|_, group| group.0[15] == 3);
    for round in 0..2 {
        let spared = rig.join(0, full(GROUP)).unwrap().gid;
        rig.join(1, sender(GROUP)).unwrap();
        let other = rig.join(2, full("239.1.2.4")).unwrap().gid;
        match round {
            0 => (0..3).for_each(|who| rig.leave(who)),
            _ => rig.port.shut_down(rig.now),
        }
        rig.run(PATIENCE);
        assert_eq!(rig.sa.states(), [9]);
        assert!(rig.sa.groups.contains_key(&spared) && !rig.sa.groups.contains_key(&other));
        assert!(rig.port.is_idle());
    }
}

#[test]
fn a_sender_that_outlasts_the_full_members_keeps_its_group() {
    let mut rig = Rig::new();
    let group = rig.join(0, full(GROUP)).unwrap();
    rig.join(1, sender(GROUP)).unwrap();
    rig.leave(0);
    rig.run(PATIENCE);
    assert_eq!((rig.group(1), rig.sa.states()), (group, vec![9]));
    rig.leave(1);
    rig.assert_nothing_is_left();
}

#[test]
fn each_wildcard_gets_a_group_that_others_can_name() {
    let mut rig = Rig::new();
    let group = rig.join(0, full("0.0.0.0")).unwrap();
    assert_ne!(rig.join(1, full("::")).unwrap().gid, group.gid);
    let by_name = Join { address: GroupAddress::Gid(group.gid), ..full(GROUP) };
    assert_eq!((rig.join(2, by_name), rig.calls.len()), (Ok(group), 3));
    for other in [Join { qkey: Some(7), ..by_name }, Join { pkey: Pkey(0x8001), ..by_name }] {
        for send_only in [false, true] {
            let error = rig.join(3, Join { send_only, ..other }).unwrap_err();
            assert!(error.to_string().contains("refused"));
        }
    }
    (0..2).for_each(|who| rig.leave(who));
    rig.run(PATIENCE);
    assert_eq!(rig.group(2), group);
    rig.leave(2);
    rig.assert_nothing_is_left();
}

#[test]
fn a_join_that_is_cancelled_at_any_moment_is_left() {
    for (milliseconds, address) in (0..90).flat_map(|ms| [(ms, GROUP), (ms, "::")]) {
        let mut rig = Rig::new();
        rig.start(0, full(address));
        rig.run(Duration::from_millis(milliseconds));
        rig.leave(0);
        assert_eq!(rig.join(0, Join { qkey: Some(7), ..full(address) }).unwrap().qkey, 7);
        rig.leave(0);
        rig.assert_nothing_is_left();
    }
}

#[test]
fn leaving_withdraws_a_queued_event() {
    let mut rig = Rig::new();
    rig.join(0, full(GROUP)).unwrap();
    rig.start(1, full(GROUP));
    rig.start(2, full("10.0.0.1"));
    (1..3).for_each(|who| rig.leave(who));
    assert_eq!(rig.port.poll_event(), None);
}

#[test]
fn a_join_that_timed_out_is_left_but_not_for_ever() {
    let mut rig = Rig::new();
    rig.join(0, full("255.255.255.255")).unwrap();
    rig.lost_answers = 100;
    assert_eq!(rig.join(1, full(GROUP)), Err(SaError::TimedOut.into()));
    rig.leave(0);
    rig.assert_nothing_is_left();
    assert_eq!(rig.calls.iter().filter(|call| call.method == MemberMethod::Delete).count(), 6);
}

#[test]
fn a_full_sa_says_so_and_other_groups_carry_on() {
    let mut rig = Rig::new();
    rig.sa.room = 3;
    let group = rig.join(0, full(GROUP));
    assert_eq!(rig.join(1, full("239.1.2.4")), Err(GroupError::NoRoom));
    rig.port.join(rig.now, 9, &full("239.1.2.5"), rig.now + Duration::from_secs(1));
    rig.told.insert(9, None);
    assert_eq!(rig.join(2, sender(GROUP)), group);
    assert_eq!(rig.told[&9], Some(Err(GroupError::NoRoom)));
    (0..3).for_each(|who| rig.leave(who));
    rig.assert_nothing_is_left();
}

#[test]
fn senders_join_an_old_sa_in_full() {
    let mut rig = Rig::new();
    rig.sa.knows_send_only = false;
    assert_eq!(rig.join(0, sender(GROUP)).unwrap(), rig.join(1, full(GROUP)).unwrap());
    rig.leave(1);
    rig.run(PATIENCE);
    assert_eq!(rig.sa.states(), [1]);
    rig.leave(0);
    rig.assert_nothing_is_left();
}

#[test]
fn every_asker_sees_the_broadcast_group_or_its_absence() {
    let mut rig = Rig::new();
    let deadlines = [rig.now + PATIENCE, rig.now + PATIENCE, rig.now + PATIENCE / 2];
    let ask = |rig: &mut Rig, pkey| deadlines.map(|by| rig.port.broadcast(rig.now, Pkey(pkey), by));
    assert!([1, 2].iter().flat_map(|&pkey| ask(&mut rig, pkey)).all(|poll| poll.is_pending()));
    rig.run(Duration::from_secs(1));
    let missing = GroupError::NoBroadcastGroup(Pkey(0x8002));
    assert!(ask(&mut rig, 2).iter().all(|poll| *poll == Poll::Ready(Err(missing.clone()))));
    assert!(ask(&mut rig, 1).iter().all(|p| matches!(p, Poll::Ready(Ok(g)) if g.lid.0 == 0xc001)));
    assert_eq!(rig.calls.len(), 2);
    assert_eq!(rig.join(0, Join { pkey: Pkey(2), ..full(GROUP) }), Err(missing));
    rig.assert_nothing_is_left();
}

#[test]
fn an_unanswered_lookup_ends_at_the_deadline() {
    let mut rig = Rig::new();
    rig.lost_requests = 100;
    let deadline = rig.now + PATIENCE;
    assert!(rig.port.broadcast(rig.now, Pkey::DEFAULT, deadline).is_pending());
    assert_eq!(rig.join(0, full(GROUP)), Err(SaError::TimedOut.into()));
    let outcome = rig.port.broadcast(rig.now, Pkey::DEFAULT, deadline);
    assert_eq!(outcome, Poll::Ready(Err(SaError::TimedOut.into())));
    rig.assert_nothing_is_left();
}

#[test]
fn shutting_down_leaves_everything_and_fails_joins() {
    let mut rig = Rig::new();
    rig.join(0, full(GROUP)).unwrap();
    rig.start(1, sender("::"));
    rig.port.shut_down(rig.now);
    rig.run(Duration::from_millis(100));
    assert!(rig.port.is_idle());
    assert_eq!(rig.told[&1], Some(Err(SaError::ShutDown.into())));
    assert_eq!(rig.join(2, full(GROUP)), Err(SaError::ShutDown.into()));
    rig.assert_nothing_is_left();
}
