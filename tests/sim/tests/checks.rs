//! A short share of the simulation, and the search within its quick bounds.

use std::ops::Range;

use ibcm_cm_core::State::*;
use ibcm_sim::{Bounds, Scenario, Totals, search, simulate};

fn total(scenario: Scenario, seeds: Range<u64>) -> Totals {
    let mut total = Totals::default();
    for seed in seeds {
        total += simulate(scenario, seed).unwrap_or_else(|broken| panic!("{broken}"));
    }
    total
}

#[test]
fn simulation_connects_999_in_1000_at_30_percent_loss() {
    let totals = total(Scenario { loss: Some(30), chaos: false }, 0..10);
    assert_eq!((totals.connects, totals.lookups, totals.resolved), (2000, 200, 200));
    assert!((1998..=2000).contains(&totals.connected), "{totals:?}");
    assert!((28..32).contains(&(totals.lost * 100 / totals.sent)), "{totals:?}");
}

#[test]
fn simulation_breaks_no_check_with_crashes_and_random_calls() {
    let totals = total(Scenario { loss: None, chaos: true }, 0..20);
    assert!(totals.crashes > 0 && totals.stale > 0 && totals.connected > 1000, "{totals:?}");
}

#[test]
fn simulation_on_a_dead_network_ends_every_connect() {
    let totals = total(Scenario { loss: Some(100), chaos: false }, 0..1);
    assert_eq!((totals.connects, totals.connected), (200, 0));
    // Each of the 200 connects and 20 lookups is sent 16 times. A connect may add eight early
    // copies.
    assert!((220 * 16 + 1..=220 * 16 + 200 * 8).contains(&totals.sent), "{totals:?}");
}

#[test]
fn simulation_repeats_itself_from_a_seed() {
    let run = |seed| total(Scenario { loss: None, chaos: true }, seed..seed + 1);
    assert_eq!(run(7), run(7));
    assert_ne!(run(7), run(8));
}

#[test]
fn search_breaks_no_check_and_yields_the_documented_table() {
    let table = search(Bounds::QUICK).unwrap_or_else(|broken| panic!("{broken}")).table;
    let opening = [RequestSent, RequestReceived, ReplySent, ReplyReceived, Established];
    for state in opening.into_iter().chain([DisconnectSent, DisconnectReceived, TimeWait, Idle]) {
        assert!(table.covers(state), "{state:?} was never reached");
    }
    assert!(
        table.to_string() == include_str!("../../../docs/states.md"),
        "stale: cargo run -p ibcm-sim -- states > docs/states.md"
    );
}
