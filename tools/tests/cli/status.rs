//! `status`, with and without a broker. The lab shows it a connection.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use ibcm::mad::port::{Faults, FaultyPort};
use ibcm::{Options, Stack};
use ibcm_broker::{PrivateBroker, Server};
use ibcm_host::Settings;
use rustix::fs::{CWD, FileType, Mode, mknodat};
use serde_json::json;

use crate::running::run;

const TIMEOUT: Duration = Duration::from_secs(120);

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

#[test]
fn a_lost_request_shows_with_its_state_and_its_retries_so_far() {
    let mut settings = Settings::default();
    settings.devices = "soft".parse().unwrap();
    let mut faults = Faults::default();
    faults.send_loss = 1.0;
    settings.wrappers.push(Box::new(move |port| Arc::new(FaultyPort::new(port, faults))));
    let broker = PrivateBroker::start(settings).unwrap();
    let stack = Stack::builder()
        .socket(&broker.socket)
        .shared_devices(broker.shared_devices)
        .open()
        .unwrap();

    let options = Options::new().resend_interval(Duration::from_secs(1)).timeout(TIMEOUT);
    let client = stack.clone();
    let connecting =
        thread::spawn(move || client.connect_with((client.addresses()[0], 7), &options));
    let words = format!("status --socket {} --json", broker.socket.display());
    let row = loop {
        assert!(!connecting.is_finished(), "no second retry was shown");
        // Null until the thread has begun its connect.
        let row = run(&words).json()["rows"][0].clone();
        if row["retries"].as_u64() >= Some(2) {
            break row;
        }
        thread::sleep(Duration::from_millis(50));
    };
    assert_eq!(row["state"], "req-sent");
    assert!(row["retries"].as_u64() <= Some(stack.counters().mads.resent));
    stack.shut_down();
    connecting.join().unwrap().unwrap_err();
}
