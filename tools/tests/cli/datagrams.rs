//! `ping --ud` and `mcast`.

use std::io::Write;
use std::process::Stdio;

use ibcm::{Datagram, Stack};
use rustix::process::Signal;

use crate::running::{Outcome, Running, ibcmctl, run};

fn send(group: &str, input: &[u8]) -> Outcome {
    let mut sender = Running::start(ibcmctl(&format!("mcast send {group}")).stdin(Stdio::piped()));
    sender.child.stdin.take().unwrap().write_all(input).unwrap();
    sender.finish()
}

#[test]
fn a_listener_echoes_datagrams_of_any_size_that_fits() {
    let (server, address) = Running::listening(&mut ibcmctl("ping --ud --listen 0.0.0.0:0"));
    for size in [1, 64, 4096] {
        assert_eq!(
            run(&format!("ping --ud {address} -c 3 -s {size} --json")).json()["verified"],
            3
        );
    }
    run(&format!("ping --ud {address} -c 1 -s 4097")).fails_with("exceeds the MTU of 4096");
    run(&format!("ping --ud {}:1", address.split(':').next().unwrap()))
        .fails_with("nothing listens on that port");
    server.signal(Signal::TERM);
    assert_eq!(server.finish().success(), "9 pings answered\n");
}

#[test]
fn a_ping_that_is_not_answered_is_a_failure() {
    let silent = Datagram::bind(&Stack::on("soft").unwrap(), "0.0.0.0:0").unwrap();
    run(&format!("ping --ud {} -c 1", silent.reachable_address()))
        .fails_with("did not answer 1 of 1 pings");
}

#[test]
fn each_line_is_a_datagram_and_is_printed_safely() {
    let [high, middle, low]: [u8; 3] = rand::random();
    let group = format!("239.{high}.{middle}.{low}");
    let receivers =
        [(); 2].map(|()| Running::listening(&mut ibcmctl(&format!("mcast recv {group} -c 4"))).0);
    send(&group, b"one\r\n\n\x1b[2Jthree\nno end").success();
    for receiver in receivers {
        assert_eq!(receiver.finish().success(), "one\n\n\\u{1b}[2Jthree\nno end\n");
    }
    send(&group, &[b"fits\n", &[b'x'; 4097][..]].concat())
        .fails_with("line 2 exceeds the MTU of 4096");
    run("mcast recv 192.0.2.1").fails_with("multicast");
    run(&format!("mcast recv {group} --port-space ipoib")).fails_with("only on InfiniBand");
}

#[test]
#[ignore = "needs user namespaces and iproute2"]
fn a_slow_link_holds_the_sender_up_and_loses_nothing() {
    const LINES: usize = 3000;
    let script = format!(
        "ip link set lo up
        tc qdisc add dev lo root tbf rate 20mbit burst 16k limit 100m
        yes {} | head -n {LINES} | \"$0\" --device soft mcast send 239.1.2.3
        until tc -s qdisc show dev lo | grep -q 'backlog 0b'; do sleep 0.1; done
        tc -s qdisc show dev lo",
        "x".repeat(1000)
    );
    let mut command = std::process::Command::new("unshare");
    command.args(["-Urn", "sh", "-ec", &script, env!("CARGO_BIN_EXE_ibcmctl")]);
    let report = Outcome::from(command.output().unwrap()).success();
    let packets = report.split_once(" pkt").unwrap().0.rsplit(' ').next().unwrap();
    assert!(packets.parse::<usize>().unwrap() >= LINES, "{report}");
}
