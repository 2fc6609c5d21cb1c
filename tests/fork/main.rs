//! `fork` on soft devices. It is one test in a binary of its own, as a child has only one thread.

use ibcm::Stack;
use ibcm_tests::{forking, soft};

#[test]
fn a_child_loses_what_it_inherits_and_starts_anew() {
    forking::children_inherit_nothing(soft, 30, || forking::use_anew(&soft()));
    forking::a_busy_pool_holds_no_child_up(&soft());

    // The daemon can open the device's UDP port only if it has closed the copy that it inherited.
    let device = format!("soft:{}", soft().addresses()[0]);
    forking::a_daemon_takes_over(|| Stack::on(&device).unwrap());
}
