//! The demo, the list of devices, and what wrong input leads to.

use std::process::Command;

use crate::running::{Outcome, Running, ibcmctl, run};

#[test]
fn the_demo_shows_the_exchange_in_order() {
    let expected = [
        "REQ",
        "REP",
        "RTU",
        "SEND",
        "RDMA WRITE",
        "RDMA READ",
        "DREQ",
        "DREP",
        "SIDR_REQ",
        "SIDR_REP",
        "DATAGRAM",
        "MULTICAST",
    ];
    let steps = run("demo --json").json()["steps"].as_array().unwrap().clone();
    let names: Vec<_> = steps.iter().map(|step| step["name"].as_str().unwrap()).collect();
    assert_eq!(names, expected);
    assert!(steps.is_sorted_by_key(|step| step["ms"].as_f64().unwrap()));

    let ladder = run("demo").success();
    assert!(ladder.contains("- REQ -------------->|"), "{ladder}");
    assert!(ladder.contains("|<-------------- REP -"), "{ladder}");
}

#[test]
fn devices_describes_the_soft_port() {
    let port = &run("devices --json").json()["ports"][0];
    assert_eq!((&port["state"], &port["cm_available"]), (&"active".into(), &true.into()));
    assert_eq!(port["name"], format!("soft:{}", port["gids"][0]["address"].as_str().unwrap()));
    assert!(run("devices").success().contains("RoCE v2"));
}

#[test]
fn wrong_usage_exits_with_2_and_prints_no_result() {
    for words in [
        "",
        "frobnicate",
        "ping",
        "ping 127.0.0.1:",
        "connect 127.0.0.1",
        "connect ::1:7174",
        "ping 127.0.0.1:7 --listen 0.0.0.0:7",
        "ping 127.0.0.1:7 -c 0",
        "ping 127.0.0.1:7 -s 0",
        "ping 127.0.0.1:7 -s 99999999",
        "ping 127.0.0.1:7 --mtu 1500",
        "ping 127.0.0.1:7 --retry-count 8",
        "ping 127.0.0.1:7 --timeout nan",
        "connect 127.0.0.1:65536",
        "devices --device soft:nowhere",
    ] {
        let outcome = run(words);
        assert_eq!((outcome.status, outcome.stdout.as_str()), (Some(2), ""), "{words}");
    }
}

#[test]
fn each_failure_is_one_line_with_its_remedy() {
    let (_holder, address) = Running::listening(&mut ibcmctl("ping --listen 0.0.0.0:7174"));
    let host = address.strip_suffix(":7174").unwrap();
    for (words, remedy) in [
        ("devices --device nothing9".to_owned(), "`ibcmctl devices` lists them"),
        ("devices --device soft:203.0.113.9".to_owned(), "not an address of this host; choose"),
        (format!("devices --device soft:{host}"), "UDP port 4791"),
        (format!("ping {host}:1"), "nothing listens on that port (REJ 8"),
        (format!("connect {address}"), "both ends must use ibcm's byte stream"),
        ("ping [::1]:7174".to_owned(), "IPv6"),
        ("ping --listen 203.0.113.9:7174".to_owned(), "no RDMA port has"),
    ] {
        run(&words).fails_with(remedy);
    }
    let outcome = run(&format!("--json ping {host}:1"));
    let error = &serde_json::from_str::<serde_json::Value>(&outcome.stderr).unwrap()["error"];
    assert_eq!((&error["kind"], &error["reject_reason"]), (&"rejected".into(), &8.into()));
}

#[test]
fn too_few_descriptors_at_any_step_is_one_line() {
    let outcomes = (4..80).map(|limit| {
        let line = format!("ulimit -n {limit}; exec \"$0\" demo");
        let mut shell = Command::new("sh");
        Outcome::from(shell.args(["-c", &line, env!("CARGO_BIN_EXE_ibcmctl")]).output().unwrap())
    });
    // Below some limit the loader itself fails.
    let outcomes: Vec<_> = outcomes.skip_while(|outcome| outcome.status == Some(127)).collect();
    let failures = outcomes.iter().take_while(|outcome| outcome.status != Some(0));
    let count = failures.map(|outcome| outcome.fails_with("`ulimit -n`")).count();
    assert!(0 < count && count < outcomes.len());
}

#[test]
fn flags_take_the_forms_that_people_are_used_to() {
    for ud in ["", "--ud"] {
        let (_server, address) =
            Running::listening(&mut ibcmctl(&format!("ping {ud} --listen 7174")));
        let host = address.strip_suffix(":7174").unwrap();
        let flags = "-c 2 -s 1KiB -i 1ms -w 2m --mtu 1K --tos 0x68 --ack-timeout 0.5";
        let output = run(&format!("ping {ud} {host} {flags}")).success();
        assert!(output.contains("1024 bytes"), "{output}");
    }
}
