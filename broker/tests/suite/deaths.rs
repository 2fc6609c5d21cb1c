//! Client, broker or both die at every step, with no MAD lost and with each one lost.

use ibcm_cm_core::State;

use crate::world::{BROKER, Plan, REMOTE, World};

const PLANS: [Plan; 8] = [
    Plan::Stay,
    Plan::Disconnect([true, false]),
    Plan::Disconnect([false, true]),
    Plan::Disconnect([true, true]),
    Plan::RefuseRequest,
    Plan::RejectRequest,
    Plan::RejectReply,
    Plan::GiveUp,
];

#[derive(Clone, Copy, Debug)]
enum Death {
    Client { heard: bool },
    Broker,
    Both,
    ClientThenBroker,
}

#[derive(Clone, Copy, Debug)]
struct Case {
    hosts: [u8; 2],
    victim: usize,
    plan: Plan,
    death: Death,
    step: usize,
    lost: Option<usize>,
}

/// Runs one case. Returns how many MADs crossed the wire, or `None` if the exchange had ended
/// before the step at which the victim dies.
fn play(case: Case) -> Option<usize> {
    let Case { hosts, victim, plan, death, step, lost } = case;
    let mut world = World::new(hosts, plan, lost);
    (0..step).all(|_| world.step()).then_some(())?;
    match death {
        Death::Client { heard } => world.kill_client(victim, heard),
        Death::Broker => world.restart_broker(None),
        Death::Both => world.restart_broker(Some(victim)),
        Death::ClientThenBroker => {
            world.kill_client(victim, true);
            world.restart_broker(None);
        }
    }
    world.settle();
    if matches!(death, Death::Client { .. }) && lost.is_none() {
        assert_eq!(world.open(1 - victim), [], "the peer waits for a timer: {case:?}");
    }
    world.run_out();
    if matches!(death, Death::Broker) && plan == Plan::Stay {
        assert_eq!([world.open(0), world.open(1)], [[State::Established]; 2], "{case:?}");
        world.plan = Plan::Disconnect([victim == 0, victim == 1]);
        world.run_out();
    }
    assert!(world.router.holds_no_record(), "the broker holds something: {case:?}");
    assert!(world.store.is_empty(), "the store holds something: {case:?}");
    for end in world.ends.iter().filter(|end| end.alive) {
        assert!(end.cm.is_empty(), "{:?} is left: {case:?}", end.cm.snapshots());
    }
    Some(world.carried)
}

fn play_all(death: Death) {
    let own = [BROKER; 2];
    for (hosts, victim) in [([BROKER, REMOTE], 0), ([REMOTE, BROKER], 1), (own, 0), (own, 1)] {
        for plan in PLANS {
            for step in 0.. {
                let case = Case { hosts, victim, plan, death, step, lost: None };
                let Some(carried) = play(case) else {
                    assert!(step > 4, "nothing happened: {case:?}");
                    break;
                };
                (0..carried).for_each(|lost| _ = play(Case { lost: Some(lost), ..case }));
            }
        }
    }
}

#[test]
fn a_dead_client_leaves_nothing_and_its_peer_learns_at_once() {
    play_all(Death::Client { heard: true });
    play_all(Death::Client { heard: false });
}

#[test]
fn connections_outlive_a_broker_and_can_be_closed() {
    play_all(Death::Broker);
}

#[test]
fn a_client_that_dies_with_its_broker_leaves_nothing() {
    play_all(Death::Both);
}

#[test]
fn a_broker_that_dies_during_a_cleanup_leaves_nothing() {
    play_all(Death::ClientThenBroker);
}

#[test]
fn early_copies_at_any_step_raise_no_second_request_and_leave_no_record() {
    for hosts in [[BROKER, REMOTE], [REMOTE, BROKER], [BROKER, BROKER]] {
        for (plan, step) in PLANS.into_iter().flat_map(|plan| (0..30).map(move |it| (plan, it))) {
            let mut world = World::new(hosts, plan, None);
            for _ in 0..step {
                world.step();
            }
            world.resend_early();
            world.step();
            world.resend_early();
            world.run_out();
            let case = (hosts, plan, step);
            assert_eq!(world.offered, 1, "{case:?}");
            let open = if plan == Plan::Stay { vec![State::Established] } else { vec![] };
            assert_eq!([world.open(0), world.open(1)], [open.clone(), open], "{case:?}");
            assert_eq!(world.router.holds_no_record(), plan != Plan::Stay, "{case:?}");
        }
    }
}
