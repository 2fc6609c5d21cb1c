//! `probe` tells its four outcomes apart.

use std::net::UdpSocket;

use ibcm::{Options, Stack};
use serde_json::{Value, json};

use crate::running::{Outcome, Running, ibcmctl, run};

/// The text and the JSON of a probe whose requests `answer` deals with.
fn probe(words: &str, status: i32, answer: impl Fn()) -> (String, Value) {
    let [text, json] = ["", "--json"].map(|form| {
        let probe = Running::start(&mut ibcmctl(&format!("probe {words} {form}")));
        answer();
        let Outcome { status: found, stdout, stderr } = probe.finish();
        assert_eq!((found, stderr.as_str()), (Some(status), ""));
        stdout
    });
    (text, serde_json::from_str(&json).unwrap())
}

#[test]
fn an_acceptance_shows_the_agreed_parameters() {
    let options = Options::new().responder_resources(3).private_data(b"ok");
    let listener = Stack::on("soft").unwrap().listen_with("0.0.0.0:0", &options).unwrap();
    let words = format!("{} --private-data 01:AB", listener.addresses()[0]);
    let (text, json) = probe(&words, 0, || {
        let connection = listener.accept().unwrap();
        assert_eq!(connection.private_data()[..3], [1, 0xab, 0]);
        assert_eq!(connection.recv().unwrap(), None);
    });
    assert!(text.contains("accepted") && text.contains("6f6b \"ok\""), "{text}");
    assert_eq!(
        (&json["outcome"], &json["parameters"]["initiator_depth"]),
        (&json!("accepted"), &json!(3))
    );
}

#[test]
fn a_refusal_shows_its_reason_and_its_bytes_escaped() {
    let listener = Stack::on("soft").unwrap().listen("0.0.0.0:0").unwrap();
    let refuse = || listener.next_request().unwrap().reject(b"\x1b[2J").unwrap();
    let (text, json) = probe(&listener.addresses()[0].to_string(), 1, refuse);
    assert!(text.contains("reachable but refused") && text.contains("REJ 28"), "{text}");
    assert!(text.contains(r#"1b5b324a "\x1b[2J""#), "{text}");
    assert_eq!((&json["outcome"], &json["reject_reason"]), (&json!("refused"), &json!(28)));
}

#[test]
fn a_closed_port_is_not_a_silent_host() {
    let stack = Stack::on("soft").unwrap();
    let host = stack.addresses()[0];
    let (text, json) = probe(&format!("{host}:1"), 1, || ());
    assert!(text.contains("nobody listening") && text.contains("REJ 8"), "{text}");
    assert_eq!(json["outcome"], "nobody_listening");

    let silent = format!("127.0.{}.{}", rand::random_range(1..255), rand::random_range(1..255));
    let _deaf = UdpSocket::bind((silent.as_str(), 4791)).unwrap();
    let (text, json) = probe(&format!("{silent}:1 --timeout 0.1"), 1, || ());
    assert!(text.contains("no answer"), "{text}");
    assert_eq!(json["outcome"], "no_answer");

    let too_much = format!("probe {host}:1 --private-data {}", "00".repeat(57));
    run(&too_much).fails_with("the limit of 56");
}
