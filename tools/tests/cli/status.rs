//! `status`, with and without a broker. The lab shows it a connection.

use std::thread;

use ibcm_broker::Server;
use ibcm_host::Settings;
use rustix::fs::{CWD, FileType, Mode, mknodat};
use serde_json::json;

use crate::running::run;

#[test]
fn no_broker_is_a_failure_with_or_without_a_stale_socket() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("ibcmd.sock");
    let words = format!("status --socket {}", socket.display());
    run(&words).fails_with("start ibcmd");
    mknodat(CWD, &socket, FileType::Socket, Mode::RWXU, 0).unwrap();
    run(&words).fails_with("start ibcmd");
}

#[test]
fn an_idle_broker_shows_its_ports_and_no_rows() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("ibcmd.sock");
    let mut settings = Settings::default();
    settings.devices = "soft".parse().unwrap();
    let server = Server::open(settings, &socket, None).unwrap();
    let (port, stopper) = (server.about().ports.remove(0).name, server.stopper());
    let serving = thread::spawn(move || server.run().unwrap());

    let (words, pid) = (format!("status --socket {}", socket.display()), std::process::id());
    let broker = json!({ "pid": pid, "beside_kernel": false, "ports": [port] });
    assert_eq!(run(&format!("{words} --json")).json(), json!({ "broker": broker, "rows": [] }));
    let text = run(&words).success();
    assert!(text.starts_with(&format!("ibcmd (pid {pid}) serves {port}\nState ")), "{text}");

    stopper.stop();
    serving.join().unwrap();
}
