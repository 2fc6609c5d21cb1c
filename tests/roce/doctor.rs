//! `doctor` names each fault that a guest is given, and its command mends it.

use serde_json::Value;

use crate::harness::{AS_NOBODY, BARE, Device, LINUX, RXE, eventually, fresh_port};

const ON_LINUX: Device = Device { node: LINUX, ip: LINUX.v4, ..RXE };

/// `wrapper` is a command that runs the rest of its line.
#[track_caller]
fn doctor(Device { node, .. }: Device, wrapper: &str, arguments: &str) -> Value {
    let (status, output) = node.try_run(format!("{wrapper} ibcmctl --json doctor {arguments}"));
    let report: Value = serde_json::from_str(output.lines().last().unwrap()).unwrap();
    assert_eq!(status, i32::from(report["faults"] != 0), "{report:#}");
    report
}

fn findings(report: &Value) -> Vec<&Value> {
    let of_ports = report["ports"].as_array().unwrap().iter().map(|port| &port["findings"]);
    let lists = of_ports.chain([&report["host"], &report["peer"]["findings"]]);
    lists.filter_map(Value::as_array).flatten().collect()
}

#[track_caller]
fn assert_sound(report: &Value) {
    assert_eq!(report["faults"], 0, "{report:#}");
}

#[track_caller]
fn assert_says(report: &Value, words: &str) {
    assert!(report.to_string().contains(words), "no {words:?} in {report:#}");
}

/// Asserts that the report has this fault and no other, and returns the command that it suggests.
#[track_caller]
fn mend(report: &Value, check: &str, words: &str) -> String {
    let faults: Vec<_> = findings(report).into_iter().filter(|it| it["level"] == "fault").collect();
    assert!(faults.len() == 1 && faults[0]["check"] == check, "{report:#}");
    assert_says(&faults[0]["message"], words);
    faults[0]["mend"].as_str().unwrap().to_owned()
}

/// Whether the report finds each way to run possible: alone, shared, one device each, and beside
/// the kernel.
fn answers(report: &Value) -> [&str; 4] {
    ["alone", "shared", "one_device_each", "beside_kernel"]
        .map(|way| report["ports"][0]["ways"][way]["possible"].as_str().unwrap())
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn both_guests_are_sound_and_reach_each_other() {
    let bare = doctor(RXE, "", &LINUX.v4.to_string());
    assert_sound(&bare);
    assert_eq!(answers(&bare), ["yes", "later", "no", "yes"]);
    let way = bare["peer"]["findings"].as_array().unwrap().iter().map(|it| &it["check"]);
    assert_eq!(way.collect::<Vec<_>>(), ["route", "gid", "roce", "neighbour", "path"]);
    assert_says(&bare["peer"], "RoCE v2");
    assert_says(&bare["peer"], "MTU 1024");

    let linux = doctor(ON_LINUX, "", &BARE.v6.to_string());
    assert_sound(&linux);
    assert_eq!(answers(&linux), ["later", "later", "no", "yes"]);
    assert_says(&linux, "ib_cm is loaded, and held by");
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn its_command_unloads_ib_cm() {
    let report = doctor(ON_LINUX, "", "");
    let unload = report["ports"][0]["ways"]["alone"]["command"].as_str().unwrap();
    let _unloaded = LINUX.change(unload, "modprobe rdma_ucm");
    assert_eq!(answers(&doctor(ON_LINUX, "", ""))[0], "yes");
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn ib_umad_is_missing() {
    let _unloaded = BARE.change("modprobe -r ib_umad", "modprobe ib_umad");
    BARE.run(mend(&doctor(RXE, "", ""), "ib_umad", "ib_umad module is not loaded"));
    assert_sound(&doctor(RXE, "", ""));
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_user_has_no_rights() {
    let command = mend(&doctor(RXE, AS_NOBODY, ""), "umad", "no permission to open");
    assert_eq!(command, "sudo setfacl -m u:65534:rw /dev/infiniband/umad0");
    let _access = BARE.change("chmod 666 /dev/infiniband/umad0", "chmod 600 /dev/infiniband/umad0");
    assert_sound(&doctor(RXE, AS_NOBODY, ""));
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn the_memlock_limit_is_low() {
    let _access = BARE.change("chmod 666 /dev/infiniband/umad0", "chmod 600 /dev/infiniband/umad0");
    let low = "ulimit -S -l 64;";
    let report = doctor(RXE, &format!("{low} {AS_NOBODY}"), "");
    let command = mend(&report, "memlock", "memlock limit is low: 64 KiB");
    assert_sound(&doctor(RXE, &format!("{low} {command}; {AS_NOBODY}"), ""));
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn the_link_is_down_and_then_has_no_gid() {
    let add = "modprobe dummy numdummies=0 && ip link add spare type dummy";
    let _interface = BARE.change(add, "ip link delete spare && modprobe -r dummy");
    let _device = BARE.change("rdma link add rxe1 type rxe netdev spare", "rdma link delete rxe1");
    let look = || doctor(RXE, "", "--device rxe1");

    BARE.run(mend(&look(), "link", "the link is down"));
    eventually("rxe1 is up", || BARE.run("rdma link show rxe1/1").contains("state ACTIVE"));
    BARE.run(mend(&look(), "gid", "no GID").replace("ADDRESS/PREFIX", "198.51.100.21/24"));
    eventually("rxe1 is sound", || look()["faults"] == 0);
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn the_way_to_a_peer_is_broken() {
    mend(&doctor(RXE, "", "203.0.113.9"), "route", "no route to 203.0.113.9");
    mend(&doctor(RXE, "", "192.0.2.250"), "neighbour", "192.0.2.250 does not answer");
    mend(&doctor(RXE, "", "127.0.0.1"), "gid", "no GID for 127.0.0.1");
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn the_device_is_of_another_network_namespace() {
    let command = mend(&doctor(RXE, "unshare --net", ""), "namespace", "another network namespace");
    assert_sound(&doctor(RXE, &format!("unshare --net {command}"), ""));
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn the_owner_of_the_cm_class_is_named() {
    let _owner = RXE.serve(format!("ping --listen 0.0.0.0:{}", fresh_port()));
    let report = doctor(RXE, "", "");
    assert_says(&report["ports"][0]["ways"]["alone"], "once ibcmctl (pid ");
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_broker_stands_in_for_rights_on_umad() {
    let (folder, socket) = ("/run/doctor", "--socket /run/doctor/ibcmd.sock");
    let _folder = BARE.change(format!("mkdir -m 755 {folder}"), format!("rm -r {folder}"));
    let _broker = BARE.start(format!("ibcmd --device rxe0 {socket}"));
    eventually("the broker serves", || answers(&doctor(RXE, "", socket))[1] == "yes");

    BARE.run(format!("chown 0:0 {folder}/ibcmd.sock && chmod 660 {folder}/ibcmd.sock"));
    let denied = doctor(RXE, AS_NOBODY, socket);
    let broker = findings(&denied).into_iter().find(|it| it["check"] == "broker").unwrap();
    assert_says(&broker["message"], "no permission to use ibcmd");
    BARE.run(broker["mend"].as_str().unwrap().strip_prefix("sudo ").unwrap());

    let report = doctor(RXE, AS_NOBODY, &format!("{socket} {}", LINUX.v4));
    assert_sound(&report);
    assert_eq!(answers(&report), ["no", "yes", "no", "no"]);
}
