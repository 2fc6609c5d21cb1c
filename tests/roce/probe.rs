//! `ibcmctl probe` tells Linux's answers apart.

use std::fmt::Display;

use crate::harness::{Device, LINUX, RXE, SOFT, fresh_port};
use crate::{nvme, rping};

#[track_caller]
fn assert_probe(device: Device, arguments: impl Display, status: i32, parts: &[&str]) {
    let (found, said) = device.ibcmctl(format!("probe {arguments}")).finish();
    assert_eq!(found, status);
    parts.iter().for_each(|part| assert!(said.contains(part), "no {part:?}"));
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn nvmet_refuses_with_bytes_or_accepts() {
    let (_target, address) = nvme::target(fresh_port());
    for device in [RXE, SOFT] {
        // The target refuses record format 1 with status 2.
        let refused = ["reachable but refused", "REJ 28", " 000002 "];
        assert_probe(device, format!("{address} --private-data 0100"), 1, &refused);
        // This asks for an admin queue of 32 entries, which the target's private data confirms.
        let accepted = ["accepted in", " 000020 "];
        assert_probe(device, format!("{address} --private-data 0000000020001f00"), 0, &accepted);
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn rping_accepts_and_a_closed_port_has_nobody() {
    for device in [RXE, SOFT] {
        let (server, address) = rping::server(LINUX.v4, 64);
        assert_probe(device, address, 0, &["accepted in", "mtu                  1024\n"]);
        assert!(server.finish().1.contains("server DISCONNECT EVENT"));
        let closed = format!("{}:{}", LINUX.v4, fresh_port());
        assert_probe(device, closed, 1, &["nobody listening", "REJ 8"]);
    }
}
