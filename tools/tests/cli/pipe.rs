//! `listen` and `connect`.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::process::Stdio;

use rustix::process::Signal;

use crate::running::{Running, ibcmctl};

/// A listener and a client whose inputs stay open, once a byte has passed between them.
fn talking() -> (Running, Running) {
    let (mut server, address) =
        Running::listening(ibcmctl("listen 0.0.0.0:0").stdin(Stdio::piped()));
    let mut client = Running::start(ibcmctl(&format!("connect {address}")).stdin(Stdio::piped()));
    client.child.stdin.as_mut().unwrap().write_all(b"x").unwrap();
    server.child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    (server, client)
}

#[test]
fn files_cross_in_both_directions_and_both_ends_succeed() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    for lengths in [[0, 0], [3_000_001, 0], [1, 2_000_000]] {
        let inputs = lengths.map(|length| rand::random_iter().take(length).collect::<Vec<u8>>());
        let command = |words: &str, side: usize| {
            fs::write(path(&format!("in{side}")), &inputs[side]).unwrap();
            let mut command = ibcmctl(words);
            command.stdin(File::open(path(&format!("in{side}"))).unwrap());
            command.stdout(File::create(path(&format!("out{side}"))).unwrap());
            command
        };
        let (server, address) = Running::listening(&mut command("listen 0.0.0.0:0", 0));
        Running::start(&mut command(&format!("connect {address}"), 1)).finish().success();
        server.finish().success();
        assert!(["out1", "out0"].map(|name| fs::read(path(name)).unwrap()) == inputs);
    }
}

#[test]
fn a_signal_fails_both_ends_as_the_stream_is_incomplete() {
    for signal in [Signal::TERM, Signal::HUP] {
        let (server, client) = talking();
        client.signal(signal);
        client.finish().fails_with("interrupted");
        server.finish().fails_with("closed before the stream's end");
    }
}

#[test]
fn a_hangup_that_was_ignored_at_the_start_stays_ignored() {
    let mut nohup = std::process::Command::new("sh");
    let script = "trap '' HUP; exec \"$0\" --device soft ping --listen 0.0.0.0:0";
    nohup.args(["-c", script, env!("CARGO_BIN_EXE_ibcmctl")]).stderr(Stdio::piped());
    let (server, address) = Running::listening(nohup.stdout(Stdio::null()));
    server.signal(Signal::HUP);
    crate::running::run(&format!("ping {address} -c 3")).success();
}

#[test]
fn output_that_cannot_be_written_fails_the_sender_too() {
    let (mut server, mut client) = talking();
    let output = format!("/proc/{}/fd/1", server.child.id());
    let mut output = std::fs::File::options().write(true).open(output).unwrap();
    drop(server.child.stdout.take());
    // A child that another test is just starting may still have the reading end.
    while output.write(b"?").is_ok() {
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    client.child.stdin.take().unwrap().write_all(b"lost").unwrap();
    server.finish().fails_with("cannot write standard output");
    client.finish().fails_with("closed before the stream's end");
}

#[test]
fn a_peer_that_is_killed_is_noticed_with_nothing_to_send() {
    let (server, client) = talking();
    client.signal(Signal::KILL);
    server.finish().fails_with("the peer is dead or out of reach");
}

#[test]
fn the_output_ends_with_the_peers_data_while_the_input_stays_open() {
    for is_client_first in [true, false] {
        let (server, client) = talking();
        let (mut first, mut second) =
            if is_client_first { (client, server) } else { (server, client) };
        first.child.stdin = None;
        assert_eq!(second.child.stdout.as_mut().unwrap().read(&mut [0]).unwrap(), 0);
        second.child.stdin.take().unwrap().write_all(b"reply").unwrap();
        assert_eq!(
            (first.finish().success(), second.finish().success()),
            ("reply".into(), "".into())
        );
    }
}
