//! The C program in `walk/` prints the same on our librdmacm as on Linux's.

use std::env;

use crate::harness::{BARE, BRIDGE, Broker, LINUX, Node, shared};

/// Linux's line and ours, for each deliberate difference. docs/c-programs.md gives the reasons.
const DIFFERENCES: &[(&str, &str)] = &[
    ("the mask for RTR before connecting: 57", "the mask for RTR before connecting: EINVAL"),
    ("the mask for RTS for datagrams: 113", "the mask for RTS for datagrams: 65537"),
    ("P_Key: 0", "P_Key: ffff"),
    (
        "disconnected before the RTU: ESTABLISHED status=0",
        "disconnected before the RTU: DISCONNECTED status=0",
    ),
    ("CONNECT_ERROR's status: -1", "CONNECT_ERROR's status: -22"),
    ("loopback: peer=127.0.0.1:7001", "loopback: peer=own:7001"),
    ("from loopback: ADDR_ERROR status=-19", "from loopback: ADDR_RESOLVED status=0"),
    ("an IPv6 group: errno 524", "an IPv6 group: EINVAL"),
];

/// The command that plays some scenes on a node, with the library that the system gives it.
fn walk(node: Node, scenes: &str) -> String {
    let program = shared("walk").display().to_string();
    if !shared("walk").exists() {
        let sources = format!("'{}'/roce/walk/*.c", env!("CARGO_MANIFEST_DIR"));
        let libraries = "-lrdmacm -libverbs -pthread";
        BRIDGE.run(format!("cc -Wall -Wextra -Werror -o '{program}' {sources} {libraries}"));
    }
    format!("'{program}' {} {} {scenes}", node.v4, node.v6)
}

pub fn walk_on_ours(scenes: &str) -> String {
    let library = env::current_exe().unwrap().with_file_name("librdmacm.so");
    format!("env LD_PRELOAD='{}' {}", library.display(), walk(BARE, scenes))
}

#[track_caller]
fn assert_same(linux: &str, ours: &str) {
    let mut scene = "";
    let mut found = Vec::new();
    for pair @ (theirs, mine) in linux.lines().zip(ours.lines()) {
        scene = theirs.strip_prefix("== ").unwrap_or(scene);
        if theirs != mine {
            assert!(DIFFERENCES.contains(&pair), "in {scene}:\nLinux: {theirs}\nibcm:  {mine}");
            found.push(pair);
        }
    }
    assert_eq!(linux.lines().count(), ours.lines().count());
    assert_eq!(found, DIFFERENCES, "a listed difference has gone");
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_walk_through_the_rules_prints_what_it_does_on_linux() {
    let linux = LINUX.start(walk(LINUX, "both"));
    let alone = BARE.run(walk_on_ours("both"));
    let linux = linux.succeed();
    assert_same(&linux, &alone);

    let broker = Broker::start();
    let client = broker.as_user(0);
    assert_same(&linux, &BARE.run(format!("{client} {}", walk_on_ours("both"))));
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn what_linux_crashes_on_or_does_not_promise_is_harmless() {
    assert_eq!(BARE.run(walk_on_ours("ibcm")).matches("== ").count(), 13);
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_soft_device_without_our_libibverbs_gives_enodev_and_the_log_says_why() {
    let line = format!("IBCM_DEVICE=soft:127.0.0.1 {}", walk_on_ours("no_device"));
    assert_eq!(BARE.run(&line), "== no_device\n");
    assert!(BARE.run(format!("IBCM_LOG=1 {line}")).contains("needs ibcm's libibverbs"));
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn the_log_explains_a_failure_and_names_what_a_destroy_waits_for() {
    let mut job = BARE.start(format!("IBCM_LOG=1 {}", walk_on_ours("forgotten_acknowledgement")));
    assert!(job.wait_for("rdma_disconnect").contains("the ID has no device yet"));
    let id = job.wait_for("destroying ").replace("destroying ", "");
    let warning = job.wait_for("rdma_destroy_id waits for rdma_ack_cm_event");
    assert!(warning.contains(&format!("ID {id} has a RDMA_CM_EVENT_ADDR_RESOLVED")), "{warning}");
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn calls_from_an_exit_handler_work_and_are_logged() {
    for level in ["2", "debug"] {
        let output = BARE.run(format!("IBCM_LOG={level} {}", walk_on_ours("calls_at_exit")));
        assert!(output.contains("the ID has no device yet") && output.contains("parted"));
    }
}
