//! The examples in tests/opt-in, which connect other libraries' queue pairs.

use crate::harness::{BARE, RXE};

fn run(example: &str) -> String {
    BARE.run(format!("IBCM_DEVICE={} {example} {}", RXE.name, RXE.ip))
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn two_queue_pairs_of_the_ibverbs_crate_connect() {
    assert!(run("other-queue-pairs").ends_with("verified a message each way, from PSN 0\n"));
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_raw_queue_pair_is_adopted_in_either_role() {
    assert!(run("raw-handles").ends_with("from a raw client and from a raw server\n"));
}
