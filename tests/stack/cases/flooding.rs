//! A flood of requests. `benches/flood.rs` measures the memory that a million take.

use ibcm_tests::flood::{Flood, assert_carries, connect_after_flood};
use ibcm_tests::{connect, listen, options, soft};

#[test]
fn a_flood_fills_only_the_backlog_and_spares_real_clients() {
    const SOURCES: usize = 8;
    const BACKLOG: usize = 100;
    let server = soft();
    let listener = listen(&server, &options().backlog(BACKLOG));
    let established = connect(&soft(), &listener, &options());
    Flood::new(&listener, SOURCES).run(&server, 5000, || assert_carries(&established));
    let held = server.counters().connections;
    assert!((BACKLOG + 1..=BACKLOG + 1 + SOURCES).contains(&held), "{held} are held");
    assert_carries(&connect_after_flood(&listener));
    assert_carries(&established);
}
