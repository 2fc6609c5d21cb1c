//! `decode`

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use serde_json::Value;

use crate::running::{Outcome, Running, ibcmctl};

const TRACES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/traces");

fn decode(words: &str) -> Outcome {
    ibcmctl(&format!("decode {words}")).current_dir(TRACES).output().unwrap().into()
}

fn recording(name: &str) -> Vec<u8> {
    fs::read(format!("{TRACES}/{name}")).unwrap()
}

/// Starts `ibcmctl` and writes these bytes to its standard input, which stays open.
fn piped(words: &str, bytes: &[u8]) -> Running {
    let mut running = Running::start(ibcmctl(words).stdin(Stdio::piped()));
    running.child.stdin.as_mut().unwrap().write_all(bytes).unwrap();
    running
}

fn decode_bytes(bytes: &[u8]) -> Outcome {
    let mut running = piped("decode -", bytes);
    running.child.stdin = None;
    running.finish()
}

fn objects(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn every_recording_has_the_messages_that_were_sent() {
    let whole = "REQ REP RTU DREQ DREP";
    for (name, expected) in [
        ("rping-ipv4", whole),
        ("no-listener", "REQ REJ"),
        ("listener-dies", "REQ REJ"),
        ("slow-accept", "REQ REQ MRA REP RTU DREQ DREP"),
        ("lost-req", "REQ REQ REP RTU DREQ DREP"),
        ("nvme-discovery", whole),
        ("udaddy", "SIDR_REQ SIDR_REP"),
        ("udaddy-no-listener", "SIDR_REQ SIDR_REP"),
    ] {
        let mads = objects(&decode(&format!("--json {name}.pcap")).success());
        let names: Vec<_> = mads.iter().map(|mad| mad["message"].as_str().unwrap()).collect();
        assert_eq!(names.join(" "), expected, "{name}");
    }
    assert!(
        decode("opensm-sa.txt")
            .success()
            .ends_with("58 MADs in 29 conversations, 7 with problems\n")
    );
}

#[test]
fn json_has_mads_on_standard_output_and_findings_beside_it() {
    let outcome = decode("--json no-listener.pcap");
    assert_eq!(objects(&outcome.stderr)[0]["finding"], "rejected");
    let reject = &objects(&outcome.success())[1];
    assert_eq!([&reject["src"], &reject["dst"]], ["192.0.2.11", "192.0.2.12"]);
    assert_eq!([&reject["frame"], &reject["fields"]["reason"]], [2, 8]);
    assert!(reject["time"].as_f64().unwrap() > 0.0);
}

#[test]
fn a_ladder_ends_with_what_went_wrong_and_verbose_adds_the_fields() {
    let ladder = decode("no-listener.pcap").success();
    for words in ["192.0.2.12 -> 192.0.2.11", "|--- REQ ------->|", "|<-- REJ ", "nothing listens"]
    {
        assert!(ladder.contains(words), "{ladder}");
    }
    let field = "reason: 8 (invalid service ID)";
    assert!(!ladder.contains(field) && decode("-v no-listener.pcap").success().contains(field));
}

#[test]
fn a_live_pipe_is_shown_before_it_closes() {
    for (words, expected) in [("decode -", "REJ"), ("--json decode -", r#""message":"REJ""#)] {
        let mut running = piped(words, &recording("no-listener.pcap"));
        let mut lines = BufReader::new(running.child.stdout.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().contains(expected)));
    }
}

#[test]
fn a_truncated_capture_gives_what_it_holds_and_a_warning() {
    let outcome = decode_bytes(&recording("no-listener.pcap")[..500]);
    assert_eq!(outcome.stderr, "ibcmctl: warning: the capture is truncated after frame 1\n");
    assert!(outcome.success().contains("REQ went unanswered"));
}

#[test]
fn a_capture_with_no_mads_gets_a_warning_that_says_so() {
    let outcome = decode("mckey.pcap");
    assert!(outcome.stderr.starts_with("ibcmctl: warning: the capture holds no MADs"));
    assert_eq!(outcome.success(), "");
}

#[test]
fn an_unusable_file_fails_with_its_cause() {
    decode("absent.pcap").fails_with("No such file");
    decode("../Cargo.toml").fails_with("not a pcap, a pcapng or a hex dump");
    decode("-").fails_with("standard input: it is empty");
    let mut snapped = recording("no-listener.pcap")[..24 + 16 + 96].to_vec();
    snapped[32..36].copy_from_slice(&96u32.to_le_bytes());
    decode_bytes(&snapped).fails_with("a snap length of 96 bytes");
}
