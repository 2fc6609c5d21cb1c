use ibcm_mcast::Join;

use crate::fixture::{Fixture, TIMEOUT, full, sender};

#[test]
fn groups_are_joined_again_once_the_new_sm_is_ready() {
    let mut fixture = Fixture::new();
    let joins = [full("239.1.2.3"), sender("239.1.2.3"), full("255.255.255.255")];
    for (user, join) in (0..).zip(joins) {
        fixture.join(user, join).unwrap();
    }
    fixture.fail_over(0xd000);
    fixture.sa.is_ready = false;
    fixture.run(TIMEOUT * 10);
    assert!((50..200).contains(&fixture.calls.len()), "{} calls", fixture.calls.len());
    fixture.start(3, full("239.1.2.4"));
    fixture.run(TIMEOUT / 10);
    fixture.sa.is_ready = true;
    fixture.run(TIMEOUT);
    assert!((0..4).all(|user| fixture.group(user).lid.0 >= 0xd000));
    assert_eq!((fixture.sa.states(), fixture.moves), (vec![9, 1, 1], 3));
}

#[test]
fn a_group_that_stays_as_it_was_is_not_reported() {
    let mut fixture = Fixture::new();
    let group = fixture.join(0, full("239.1.2.3")).unwrap();
    fixture.fail_over(0xc000);
    fixture.run(TIMEOUT);
    assert_eq!((fixture.group(0), fixture.moves), (group, 0));
}

#[test]
fn wildcards_get_groups_of_their_own_from_the_new_sm() {
    let mut fixture = Fixture::new();
    (0..2).for_each(|user| fixture.start(user, full("::")));
    fixture.run(TIMEOUT);
    fixture.fail_over(0xd000);
    fixture.start(2, full("::"));
    fixture.run(TIMEOUT);
    let gids = (0..3).map(|user| fixture.group(user).gid).collect::<std::collections::HashSet<_>>();
    assert_eq!((gids.len(), fixture.sa.states().len()), (3, 3));
    (0..3).for_each(|user| fixture.leave(user));
    fixture.assert_nothing_is_left();
}

#[test]
fn retries_end_with_the_last_user() {
    let mut fixture = Fixture::new();
    fixture.join(0, full("239.1.2.3")).unwrap();
    fixture.fail_over(0xd000);
    fixture.sa.capacity = 0;
    fixture.run(TIMEOUT * 3);
    fixture.leave(0);
    fixture.assert_nothing_is_left();
}

#[test]
fn a_latecomer_with_another_qkey_cannot_take_the_group_over() {
    let mut fixture = Fixture::new();
    fixture.join(0, full("239.1.2.3")).unwrap();
    fixture.start(1, Join { qkey: Some(7), ..sender("239.1.2.3") });
    fixture.start(2, full("239.1.2.3"));
    fixture.leave(0);
    fixture.fail_over(0xd000);
    fixture.run(TIMEOUT);
    assert!(fixture.group(2).lid.0 >= 0xd000);
    assert!(matches!(fixture.reported[&1], Some(Err(_))));
}
