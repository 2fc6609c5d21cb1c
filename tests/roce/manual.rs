//! The manual's commands for a host with an RDMA device.

use ibcm_test_kit::manual::blocks;

use crate::harness::{BARE, LINUX, eventually};

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn the_commands_succeed_against_a_stock_rping() {
    let _name =
        BARE.change(format!("echo {} node7 >>/etc/hosts", LINUX.v4), "sed -i /node7/d /etc/hosts");
    let _server = LINUX.start("rping -s -P");
    eventually("rping listens", || LINUX.run("rdma resource show cm_id").contains(":7174"));
    for script in blocks("sh lab") {
        BARE.run(format!("cd \"$(mktemp -d)\" && bash -e <<'END'\n{script}END"));
    }
}
