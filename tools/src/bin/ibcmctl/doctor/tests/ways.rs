//! Tests of who the doctor says has the CM class, and of the ways to run that follow from it.

use super::super::broker_state::Broker;
use super::{FakeHost, PORT};

#[test]
fn a_bare_host_can_run_alone() {
    let host = FakeHost::bare();
    assert_eq!(host.answers(), ["yes", "later", "no", "yes"]);
    assert_eq!(host.ways()["shared"]["command"], "ibcmd --device rxe0:1");
}

#[test]
fn a_loaded_ib_cm_is_a_fact() {
    let host = FakeHost::bare();
    host.load_cm();
    host.add_process(40, "rping", &["rdma_cm", "uverbs0"]);
    let text = "ib_cm is loaded, and held by ib_ipoib, rdma_ucm, rdma_cm; in use by rping (pid 40)";
    assert_eq!(host.finding("ib_cm")["message"], text);
    assert!(host.report().findings().all(|finding| finding.fix.is_none()));
    assert_eq!(host.answers(), ["later", "later", "no", "yes"]);
    assert_eq!(host.ways()["alone"]["command"], "modprobe -r ib_ipoib rdma_ucm rdma_cm ib_cm");
}

#[test]
fn a_built_in_ib_cm_leaves_only_its_side() {
    let host = FakeHost::bare();
    host.add_device(1);
    host.write(&format!("{PORT}/cm_tx_msgs/req"), "0");
    assert_eq!(host.finding("ib_cm")["message"], "ib_cm is built into the kernel");
    assert_eq!(host.answers(), ["no", "later", "no", "yes"]);
}

#[test]
fn a_device_that_ib_cm_skipped_is_ours() {
    let host = FakeHost::bare();
    host.add_device(1);
    assert_eq!(host.answers()[2], "later");
    host.load_cm();
    assert_eq!(host.answers()[2], "later");
    host.remove(&format!("{PORT}/cm_tx_msgs"));
    assert_eq!(host.answers(), ["yes", "later", "yes", "yes"]);
}

#[test]
fn the_owner_is_told_from_a_subnet_manager() {
    let host = FakeHost::bare();
    host.add_process(40, "opensm", &["umad0", "issm0"]);
    assert_eq!(host.answers()[0], "yes");
    host.add_process(41, "server", &["umad0", "umad0", "uverbs0"]);
    let text = "server (pid 41) seems to have it; umad is also open in opensm (pid 40)";
    assert_eq!(host.finding("cm-class")["message"], text);
    assert_eq!(host.ways()["alone"]["command"], "kill 41");
}

#[test]
fn a_broker_beside_the_kernel_is_two_ways_at_once() {
    let mut host = FakeHost::bare();
    host.load_cm();
    host.machine.broker = Broker::Live {
        pid: 9,
        beside_kernel: true,
        ports: vec!["rxe0:1".into()],
        view: Default::default(),
    };
    assert_eq!(host.answers(), ["no", "yes", "no", "yes"]);
}

#[test]
fn each_port_says_whom_it_reaches_and_what_is_missing() {
    use ibcm_mad::tracer::TraceError;
    let mut host = FakeHost::bare();
    let reach = |host: &FakeHost| {
        ["reaches", "reached-by"].map(|it| host.finding(it)["message"].as_str().unwrap().to_owned())
    };
    assert_eq!(reach(&host), ["Linux's CM, and ibcm"; 2]);
    host.load_cm();
    assert_eq!(reach(&host), ["Linux's CM, and ibcm", "ibcm, but not Linux's CM"]);
    let lacks: [(fn() -> _, _); 3] = [
        (|| Err(TraceError::NoPrivilege), "CAP_BPF"),
        (|| Err(TraceError::NoBtf), "CONFIG_DEBUG_INFO_BTF"),
        (|| Err(TraceError::LockedDown), "locked down"),
    ];
    for (attach, missing) in lacks {
        host.machine.attach_tracer = attach;
        let [reaches, _] = reach(&host);
        assert!(
            reaches.starts_with("ibcm, but not Linux's CM") && reaches.contains(missing),
            "{reaches}"
        );
    }
}
