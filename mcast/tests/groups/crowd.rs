use std::time::Duration;

use ibcm_mcast::Join;

use crate::rig::{PATIENCE, Rig, full};

const ADDRESSES: [&str; 5] = ["239.1.2.3", "239.1.2.4", "ff02::1", "255.255.255.255", "::"];

fn any_join(rig: &mut Rig) -> Join {
    Join { send_only: rig.below(2) == 0, ..full(ADDRESSES[rig.below(5) as usize]) }
}

#[test]
fn many_rounds_of_mixed_joins_and_stepwise_leaves_leave_nothing() {
    let mut rig = Rig::new();
    for _ in 0..1100 {
        for who in 0..6 {
            let join = any_join(&mut rig);
            rig.start(who, join);
        }
        for leaver in 0..6 {
            rig.run(PATIENCE);
            (leaver..6).for_each(|who| _ = rig.group(who));
            rig.leave(leaver);
        }
        rig.assert_nothing_is_left();
    }
}

#[test]
fn users_and_sa_agree_after_random_loss_and_failovers() {
    let (mut members, mut moves) = (0, 0);
    for seed in 0..1000 {
        let mut rig = Rig::new();
        // A request that is lost may be the last attempt at a leave.
        (rig.seed, rig.lost_answers, rig.lost_requests) = (seed, 15, seed % 2 * 15);
        for step in 0..200 {
            let who = rig.below(8) as u32;
            match rig.below(20) {
                0 => {
                    rig.fail_over(0xc000 + step * 16);
                    rig.sa.knows_send_only = rig.below(3) > 0;
                    rig.sa.is_ready = rig.below(2) > 0;
                }
                1..3 => rig.sa.is_ready = true,
                3..10 => rig.leave(who),
                _ => {
                    let qkey = (seed % 4 > 1 && rig.below(4) == 0).then_some(7);
                    let join = Join { qkey, ..any_join(&mut rig) };
                    rig.leave(who);
                    rig.start(who, join);
                }
            }
            let most = [2, 50, 5000][rig.below(3) as usize];
            let time = rig.below(most);
            rig.run(Duration::from_millis(time));
        }
        let may_have_lost_a_leave = rig.lost_requests > 0;
        (rig.lost_answers, rig.lost_requests, rig.sa.is_ready) = (0, 0, true);
        if may_have_lost_a_leave {
            rig.fail_over(0xe000);
        }
        rig.run(PATIENCE * 3);
        for (&who, told) in &rig.told {
            if told.as_ref().expect("every join ends").is_ok() {
                rig.group(who);
                members += 1;
            }
        }
        moves += rig.moves;
        (0..8).for_each(|who| rig.leave(who));
        rig.assert_nothing_is_left();
    }
    assert!(members > 500 && moves > 500, "{members} members, {moves} moves");
}
