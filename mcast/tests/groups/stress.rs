use std::time::Duration;

use ibcm_mcast::Join;

use crate::fixture::{Fixture, TIMEOUT, full};

const ADDRESSES: [&str; 5] = ["239.1.2.3", "239.1.2.4", "ff02::1", "255.255.255.255", "::"];

fn any_join(fixture: &mut Fixture) -> Join {
    Join { send_only: fixture.below(2) == 0, ..full(ADDRESSES[fixture.below(5) as usize]) }
}

#[test]
fn many_rounds_of_mixed_joins_and_stepwise_leaves_leave_nothing() {
    let mut fixture = Fixture::new();
    for _ in 0..1100 {
        for user in 0..6 {
            let join = any_join(&mut fixture);
            fixture.start(user, join);
        }
        for leaver in 0..6 {
            fixture.run(TIMEOUT);
            (leaver..6).for_each(|user| _ = fixture.group(user));
            fixture.leave(leaver);
        }
        fixture.assert_nothing_is_left();
    }
}

#[test]
fn users_and_sa_agree_after_random_loss_and_failovers() {
    let (mut members, mut moves) = (0, 0);
    for seed in 0..1000 {
        let mut fixture = Fixture::new();
        // Only odd seeds lose requests. A lost one may be the last attempt at a leave, so those
        // runs end with a failover that clears the SA.
        (fixture.seed, fixture.lost_answers, fixture.lost_requests) = (seed, 15, seed % 2 * 15);
        for step in 0..200 {
            let user = fixture.below(8) as u32;
            match fixture.below(20) {
                0 => {
                    fixture.fail_over(0xc000 + step * 16);
                    fixture.sa.knows_send_only = fixture.below(3) > 0;
                    fixture.sa.is_ready = fixture.below(2) > 0;
                }
                1..3 => fixture.sa.is_ready = true,
                3..10 => fixture.leave(user),
                _ => {
                    let qkey = (seed % 4 > 1 && fixture.below(4) == 0).then_some(7);
                    let join = Join { qkey, ..any_join(&mut fixture) };
                    fixture.leave(user);
                    fixture.start(user, join);
                }
            }
            let most = [2, 50, 5000][fixture.below(3) as usize];
            let time = fixture.below(most);
            fixture.run(Duration::from_millis(time));
        }
        let may_have_lost_a_leave = fixture.lost_requests > 0;
        (fixture.lost_answers, fixture.lost_requests, fixture.sa.is_ready) = (0, 0, true);
        if may_have_lost_a_leave {
            fixture.fail_over(0xe000);
        }
        fixture.run(TIMEOUT * 3);
        for (&user, reported) in &fixture.reported {
            if reported.as_ref().expect("every join ends").is_ok() {
                fixture.group(user);
                members += 1;
            }
        }
        moves += fixture.moves;
        (0..8).for_each(|user| fixture.leave(user));
        fixture.assert_nothing_is_left();
    }
    assert!(members > 500 && moves > 500, "{members} members, {moves} moves");
}
