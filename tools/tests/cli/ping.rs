//! `ping`, against itself and against peers that misbehave.

use std::io::{BufRead, BufReader};

use ibcm::Stack;
use rustix::process::Signal;

use crate::running::{Running, ibcmctl, run};

fn server() -> (Running, String) {
    Running::listening(&mut ibcmctl("ping --listen 0.0.0.0:0"))
}

/// A client that has had its first answer, and pings on.
fn endless_client(address: &str) -> Running {
    let mut client = Running::start(&mut ibcmctl(&format!("ping {address} -i 1000")));
    let lines = BufReader::new(client.child.stdout.as_mut().unwrap()).lines();
    assert!(lines.map(Result::unwrap).any(|line| line.contains("seq=0")));
    client
}

#[test]
fn a_listener_serves_clients_at_once_until_it_is_stopped() {
    let (server, address) = server();
    let idle = endless_client(&address);
    for size in [1, 64, 60_000] {
        let result = run(&format!("ping {address} -c 3 -s {size} --json")).json();
        assert_eq!((&result["received"], &result["size"]), (&3.into(), &size.into()));
        assert!(result["rtt_ms"]["min"].as_f64() <= result["rtt_ms"]["max"].as_f64());
    }
    let text = run(&format!("ping {address} -c 2")).success();
    assert!(text.contains(&format!("64 bytes from {address}: seq=1 time=")), "{text}");
    assert!(text.contains("2 pings transmitted, 2 received"), "{text}");

    server.signal(Signal::TERM);
    assert_eq!(server.finish().success().lines().count(), 5);
    idle.finish().fails_with("closed");
}

#[test]
fn an_interrupted_client_sums_up_and_tells_the_server() {
    let (mut server, address) = server();
    let client = endless_client(&address);
    client.signal(Signal::INT);
    assert!(client.finish().success().contains("1 pings transmitted, 1 received"));
    let mut lines = BufReader::new(server.child.stdout.as_mut().unwrap()).lines();
    assert!(lines.next().unwrap().unwrap().ends_with("1 pings answered"));
}

#[test]
fn a_server_that_echoes_nothing_is_caught() {
    let listener = Stack::on("soft").unwrap().listen("0.0.0.0:0").unwrap();
    let client = Running::start(&mut ibcmctl(&format!("ping {} -c 1", listener.addresses()[0])));
    let connection = listener.accept().unwrap();
    while connection.recv().unwrap().is_some() {
        let _ = connection.send(&[0; 16]);
    }
    client.finish().fails_with("changed, from byte 0 on");
}

#[test]
fn a_listener_outlives_clients_that_break_the_protocol() {
    let (mut server, address) = server();
    let stack = Stack::on("soft").unwrap();
    for (message, complaint) in [
        (&b"\x1b[2J"[..], "does not speak rping's protocol"),
        (&[0xff; 16], "the most is 1048576"),
        (&[0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 1], "refused access to its memory"),
    ] {
        let connection = stack.connect(&address).unwrap();
        let _ = connection.send(message);
        assert!(server.notice().contains(complaint), "{complaint}");
    }
    run(&format!("ping {address} -c 1")).success();
}
