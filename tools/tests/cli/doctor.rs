//! `doctor`, on a host with or without RDMA.

use serde_json::Value;
use tempfile::TempDir;

use crate::running::{Outcome, Running, ibcmctl, run};

/// Runs `ibcmctl` with no device in the environment, and no broker.
fn on_hardware(words: &str) -> Outcome {
    let folder = TempDir::new().unwrap();
    let mut command = ibcmctl(words);
    command.env_remove("IBCM_DEVICE").env("IBCM_SOCKET", folder.path().join("none.sock"));
    command.output().unwrap().into()
}

fn checks(findings: &Value) -> Vec<&str> {
    findings.as_array().unwrap().iter().map(|it| it["check"].as_str().unwrap()).collect()
}

#[test]
fn any_host_gets_a_report_that_its_status_agrees_with() {
    let outcome = on_hardware("doctor --json");
    let report: Value = serde_json::from_str(&outcome.stdout).unwrap();
    assert_eq!(outcome.status, Some((report["faults"] != 0).into()));
    let host = checks(&report["host"]);
    assert!(host.contains(&"ib_cm") && host.contains(&"broker"), "{report}");
    if report["ports"].as_array().unwrap().is_empty() {
        assert!(on_hardware("doctor").success().contains("`--device soft` runs without one"));
    }
}

#[test]
fn a_device_that_is_not_there_is_a_fault() {
    let outcome = on_hardware("doctor --device nothing9");
    assert_eq!((outcome.status, outcome.stderr.as_str()), (Some(1), ""));
    assert!(outcome.stdout.contains("is named nothing9") && outcome.stdout.contains("$ rdma link"));
}

#[test]
fn a_soft_device_reaches_a_peer_on_loopback() {
    let report = run("doctor 127.0.0.9:7174 --json").json();
    assert_eq!(report["ports"][0]["ways"]["alone"]["possible"], "yes");
    assert_eq!(checks(&report["peer"]["findings"]), ["route", "roce"]);
}

#[test]
fn a_soft_address_in_use_is_a_fault() {
    let (_holder, address) = Running::listening(&mut ibcmctl("ping --listen 0.0.0.0:7174"));
    let host = address.strip_suffix(":7174").unwrap();
    let outcome = run(&format!("--device soft:{host} doctor"));
    assert_eq!(outcome.status, Some(1));
    assert!(outcome.stdout.contains(&format!("UDP port 4791 of {host} is in use")));
}

#[test]
fn a_peer_that_is_no_single_host_is_a_fault() {
    let outcome = run("doctor 224.0.0.1");
    assert_eq!(outcome.status, Some(1));
    assert!(outcome.stdout.contains("not the address of one host"), "{}", outcome.stdout);
}
