//! `--capture` and `IBCM_CAPTURE`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use ibcm::mad::cm::CmMad;
use ibcm_trace::{Captured, Reader};
use rustix::process::Signal;

use crate::running::{Outcome, Running, ibcmctl, run};

const DEMO: [&str; 7] = ["REQ", "REP", "RTU", "DREQ", "DREP", "SIDR_REQ", "SIDR_REP"];

fn read(file: &Path) -> Vec<Captured> {
    Reader::new(File::open(file).unwrap()).unwrap().map(Result::unwrap).collect()
}

fn names(file: &Path) -> Vec<&'static str> {
    read(file).iter().map(|mad| CmMad::parse(&mad.bytes).unwrap().message.name()).collect()
}

#[test]
fn two_stacks_replace_one_file_and_write_each_mad_once() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("demo.pcap");
    fs::write(&file, [&0xa1b2_c3d4_u32.to_le_bytes()[..], &[7; 10_000]].concat()).unwrap();
    let demo = ibcmctl("--json demo --capture").arg(&file).output().unwrap();
    let demo = Outcome::from(demo).json();
    assert_eq!(fs::metadata(&file).unwrap().mode() & 0o777, 0o600);
    let messages = names(&file);
    // An overloaded machine may resend.
    assert!(messages.len() < 2 * DEMO.len(), "{messages:?}");
    assert!(DEMO.iter().all(|name| messages.contains(name)), "{messages:?}");
    let request = &read(&file)[0];
    assert_eq!(demo["client"], request.source.to_string());
    assert_eq!(demo["server"], request.destination.to_string());
}

#[test]
fn a_killed_process_leaves_all_that_it_sent_and_received() {
    let folder = tempfile::tempdir().unwrap();
    let [ours, theirs] = ["server", "client"].map(|name| folder.path().join(name));
    let mut listen = ibcmctl("ping --listen 0.0.0.0:7");
    let (mut server, address) = Running::listening(listen.env("IBCM_CAPTURE", &ours));
    let mut ping = ibcmctl(&format!("ping {address} -c 1 -w 120 --no-early-resends --capture"));
    // The flag must override the variable, or the client would find the server's file in use.
    Outcome::from(ping.arg(&theirs).env("IBCM_CAPTURE", &ours).output().unwrap()).success();
    let output = BufReader::new(server.child.stdout.as_mut().unwrap());
    assert!(output.lines().next().unwrap().unwrap().ends_with("1 pings answered"));
    server.signal(Signal::KILL);
    assert_eq!(server.finish().status, None);
    let [ours_seen, theirs_seen] = [&ours, &theirs].map(|file| read(file));
    for mad in &theirs_seen {
        let way = |mad: &Captured| (mad.source, mad.destination, mad.bytes);
        assert!(ours_seen.iter().any(|seen| way(seen) == way(mad)), "{mad:?}");
    }
    assert!(DEMO[..4].iter().all(|name| names(&ours).contains(name)));
}

#[test]
fn a_file_that_cannot_be_ours_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("taken").display().to_string();
    run(&format!("demo --capture {file}/x")).fails_with("taken/x\": No such file or directory");
    run("demo --capture /dev/full").fails_with("cannot write the capture \"/dev/full\": No space");
    let listen = format!("ping --listen 0.0.0.0:7 --capture {file}");
    let _server = Running::listening(&mut ibcmctl(&listen));
    run(&format!("demo --capture {file}")).fails_with("another process is writing it");
}

#[test]
fn only_a_capture_is_replaced_and_only_once_the_stack_is_open() {
    let folder = tempfile::tempdir().unwrap();
    let [notes, capture] = ["notes", "old"].map(|it| folder.path().join(it).display().to_string());
    fs::write(&notes, "precious").unwrap();
    run(&format!("demo --capture {notes}")).fails_with("that file is no capture");
    assert_eq!(fs::read(notes).unwrap(), b"precious");

    run(&format!("demo --capture {capture}")).success();
    let before = fs::read(&capture).unwrap();
    run(&format!("--device absent0 ping 127.0.0.1:7 --capture {capture}")).fails_with("absent0");
    assert!(fs::read(capture).unwrap() == before);
}

#[test]
fn a_full_disk_costs_only_the_rest_of_the_capture() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("full.pcap");
    // Two blocks hold the header and two records, and part of a third.
    let script = "trap '' XFSZ; ulimit -f 2; exec \"$0\" demo --capture \"$1\"";
    let mut shell = Command::new("sh");
    shell.args(["-c", script, env!("CARGO_BIN_EXE_ibcmctl")]).arg(&file);
    let outcome = Outcome::from(shell.output().unwrap());
    assert_eq!(outcome.stderr.matches("is missing MADs").count(), 1, "{}", outcome.stderr);
    assert!(outcome.success().contains("All data was verified"));
    assert_eq!(names(&file)[0], "REQ");
    let record = 16 + 18 + 14 + 20 + 8 + 20 + 256 + 4 + 4;
    assert_eq!((fs::metadata(&file).unwrap().len() - 24) % record, 0, "a record is torn");
}
