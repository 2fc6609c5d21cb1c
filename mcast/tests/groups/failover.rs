use ibcm_mcast::Join;

use crate::rig::{PATIENCE, Rig, full, sender};

#[test]
fn groups_are_joined_again_once_the_new_sm_is_ready() {
    let mut rig = Rig::new();
    let joins = [full("239.1.2.3"), sender("239.1.2.3"), full("255.255.255.255")];
    for (who, join) in (0..).zip(joins) {
        rig.join(who, join).unwrap();
    }
    rig.fail_over(0xd000);
    rig.sa.is_ready = false;
    rig.run(PATIENCE * 10);
    assert!((50..200).contains(&rig.calls.len()), "{} calls", rig.calls.len());
    rig.start(3, full("239.1.2.4"));
    rig.run(PATIENCE / 10);
    rig.sa.is_ready = true;
    rig.run(PATIENCE);
    assert!((0..4).all(|who| rig.group(who).lid.0 >= 0xd000));
    assert_eq!((rig.sa.states(), rig.moves), (vec![9, 1, 1], 3));
}

#[test]
fn a_group_that_stays_as_it_was_is_not_reported() {
    let mut rig = Rig::new();
    let group = rig.join(0, full("239.1.2.3")).unwrap();
    rig.fail_over(0xc000);
    rig.run(PATIENCE);
    assert_eq!((rig.group(0), rig.moves), (group, 0));
}

#[test]
fn wildcards_get_groups_of_their_own_from_the_new_sm() {
    let mut rig = Rig::new();
    (0..2).for_each(|who| rig.start(who, full("::")));
    rig.run(PATIENCE);
    rig.fail_over(0xd000);
    rig.start(2, full("::"));
    rig.run(PATIENCE);
    let gids = (0..3).map(|who| rig.group(who).gid).collect::<std::collections::HashSet<_>>();
    assert_eq!((gids.len(), rig.sa.states().len()), (3, 3));
    (0..3).for_each(|who| rig.leave(who));
    rig.assert_nothing_is_left();
}

#[test]
fn retries_end_with_the_last_user() {
    let mut rig = Rig::new();
    rig.join(0, full("239.1.2.3")).unwrap();
    rig.fail_over(0xd000);
    rig.sa.room = 0;
    rig.run(PATIENCE * 3);
    rig.leave(0);
    rig.assert_nothing_is_left();
}

#[test]
fn a_latecomer_with_another_qkey_cannot_take_the_group_over() {
    let mut rig = Rig::new();
    rig.join(0, full("239.1.2.3")).unwrap();
    rig.start(1, Join { qkey: Some(7), ..sender("239.1.2.3") });
    rig.start(2, full("239.1.2.3"));
    rig.leave(0);
    rig.fail_over(0xd000);
    rig.run(PATIENCE);
    assert!(rig.group(2).lid.0 >= 0xd000);
    assert!(matches!(rig.told[&1], Some(Err(_))));
}
