//! `ibcmctl replay`

use std::fs;
use std::io::{Seek, Write};

use serde_json::{Value, json};

use crate::running::{Outcome, ibcmctl, run};

const TRACES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/traces");

fn trace(name: &str) -> Vec<u8> {
    fs::read(format!("{TRACES}/{name}")).unwrap()
}

fn replay(flags: &str, capture: &[u8]) -> Outcome {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(capture).and_then(|()| file.rewind()).unwrap();
    ibcmctl(&format!("replay - {flags}")).stdin(file).output().unwrap().into()
}

/// Where the first CM message with this attribute begins.
fn find(capture: &[u8], attribute: u8) -> usize {
    capture.windows(18).position(|mad| mad[..4] == [1, 7, 2, 3] && mad[17] == attribute).unwrap()
}

#[test]
fn every_recording_replays_without_a_difference() {
    let paths: Vec<_> = fs::read_dir(TRACES).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(paths.len() >= 13);
    for path in paths {
        let output = Outcome::from(ibcmctl("replay").arg(&path).output().unwrap()).success();
        let skipped = if path.ends_with("opensm-sa.txt") { 8 } else { 0 };
        let totals = format!(" clean, 0 partial, {skipped} not replayed, 0 differing\n");
        assert!(output.ends_with(&totals), "{path:?}: {output}");
    }
}

#[test]
fn a_difference_is_named_and_exits_1() {
    let mut capture = trace("slow-accept.pcap");
    let qpn = find(&capture, 0x15) + 34;
    capture[qpn] ^= 1;
    let text = replay("", &capture);
    assert_eq!((text.status, &*text.stderr), (Some(1), ""));
    assert!(
        text.stdout.contains("first difference: frame 18, DREQ, receiver_qpn: the trace has 0x")
    );

    let json = replay("--json", &capture);
    let lines: Vec<Value> =
        json.stdout.lines().map(|it| serde_json::from_str(it).unwrap()).collect();
    assert_eq!((json.status, lines.len()), (Some(1), 2));
    assert_eq!(lines[0]["verdict"], "differs");
    assert_eq!(lines[0]["difference"], lines[1]["first_difference"]);
    assert_eq!(lines[1]["first_difference"]["frame"], json!(18));
}

#[test]
fn a_truncated_capture_is_partial_with_a_warning() {
    let capture = trace("slow-accept.pcap");
    let outcome = replay("", &capture[..find(&capture, 0x14)]);
    assert!(outcome.stderr.contains("warning"), "{}", outcome.stderr);
    assert!(outcome.success().contains("partial: the trace has no answer to its REP"));
}

#[test]
fn a_capture_without_mads_says_so() {
    let outcome = replay("", &trace("mckey.pcap"));
    assert!(outcome.stderr.contains("MAD"), "{}", outcome.stderr);
    assert!(outcome.success().starts_with("0 clean"));
}

#[test]
fn what_is_no_capture_is_an_error() {
    run("replay no-such-file").fails_with("no-such-file");
    replay("", b"Dear reader,\n").fails_with("cannot read the capture");
}
