//! `probe`: connects to any service, prints the parameters of its REP or the reason of its REJ, and
//! disconnects. It sends no data.

use std::time::{Duration, Instant};

use clap::Args;
use ibcm::{Connection, Error, ErrorKind, Options, RejectReason, Target};
use serde_json::{Value, json};

use crate::format::{hex, milliseconds};
use crate::tuning::ConnectionOptions;
use crate::{Context, Failure, Result};

#[derive(Args)]
pub struct Arguments {
    /// Any service; write an IPv6 address in brackets
    #[arg(value_name = "HOST:PORT")]
    peer: Target,
    /// Up to 56 bytes for the service, such as 00002000 or "00 00 20 00"
    #[arg(long, value_name = "HEX", value_parser = parse_hex)]
    private_data: Option<Box<[u8]>>,
    #[command(flatten)]
    tuning: ConnectionOptions,
}

pub fn run(context: &Context, given: &Arguments) -> Result<()> {
    let bytes = given.private_data.as_deref().unwrap_or_default();
    let options = given.tuning.over(Options::new().private_data(bytes));
    let stack = context.open()?;
    let start = Instant::now();
    let outcome = stack.connect_with(&given.peer, &options);
    let time = start.elapsed();
    match outcome {
        Ok(connection) => {
            let (text, json) = acceptance(&connection, time)?;
            crate::teardown::disconnect(&connection);
            context.result(text, json)
        }
        Err(error) => {
            let (text, json) = refusal(&error, time).ok_or(error)?;
            context.result(text, json).and(Err(Failure::InResult))
        }
    }
}

fn acceptance(connection: &Connection, time: Duration) -> Result<(String, Value)> {
    let (ours, terms) = (connection.qp_attributes()?, connection.terms());
    let parameters = json!({
        "mtu": connection.path().mtu.bytes(),
        "peer_qpn": terms.qpn.0,
        "initiator_depth": terms.initiator_depth,
        "responder_resources": terms.responder_resources,
        "retry_count": ours.retry_count,
        "rnr_retry_count": terms.rnr_retry_count,
        "ack_timeout_ms": ours.ack_timeout.map(|timeout| milliseconds(timeout.duration())),
        "flow_control": terms.flow_control,
        "peer_srq": terms.srq,
    });
    let (peer, time) = (connection.peer_address(), milliseconds(time));
    let mut text = format!("{peer}: accepted in {time:.3} ms");
    for (name, value) in parameters.as_object().into_iter().flatten() {
        text += &format!("\n  {:<20} {value}", name.replace('_', " "));
    }
    let json = json!({
        "peer": peer.to_string(),
        "outcome": "accepted",
        "ms": time,
        "parameters": parameters,
        "private_data": hex(&terms.private_data),
    });
    Ok((text + &describe(&terms.private_data), json))
}

/// Describes a failed connection, as text and JSON. Returns `None` for a local failure, which says
/// nothing about the peer.
fn refusal(error: &Error, time: Duration) -> Option<(String, Value)> {
    let (peer, rejection) = (error.address()?, error.rejection());
    let (outcome, words) = match (error.kind(), rejection.map(|rejection| rejection.reason)) {
        (_, Some(RejectReason::InvalidServiceId)) => ("nobody_listening", "nobody listening"),
        (_, Some(_)) => ("refused", "reachable but refused"),
        (ErrorKind::TimedOut | ErrorKind::HostAbsent, _) => ("no_answer", "no answer"),
        _ => return None,
    };
    let bytes = rejection.map(|rejection| &rejection.private_data[..]);
    let shown = bytes.filter(|_| outcome == "refused").map(describe).unwrap_or_default();
    let json = json!({
        "peer": peer.to_string(),
        "outcome": outcome,
        "ms": milliseconds(time),
        "cause": error.cause_text(),
        "reject_reason": rejection.map(|rejection| u16::from(rejection.reason)),
        "private_data": bytes.map(hex),
    });
    Some((format!("{peer}: {words}: {}{shown}", error.cause_text()), json))
}

/// Formats private data without its trailing zeros, most of which are padding.
fn describe(bytes: &[u8]) -> String {
    let used = bytes.iter().rposition(|&byte| byte != 0).map(|last| &bytes[..=last]);
    let shown = used.map(|used| format!("{} \"{}\", then zeros", hex(used), used.escape_ascii()));
    format!("\n  {:<20} {}", "private data", shown.as_deref().unwrap_or("all zeros"))
}

fn parse_hex(text: &str) -> std::result::Result<Box<[u8]>, &'static str> {
    let groups = text.split(|c: char| c.is_whitespace() || c == ':' || c == ',');
    let groups = groups.map(|group| group.trim_start_matches("0x").trim_start_matches("0X"));
    let byte = |pair: &[u8]| {
        let digit = |at: usize| char::from(*pair.get(at)?).to_digit(16);
        Some((digit(0)? << 4 | digit(1)?) as u8)
    };
    let bytes: Option<_> = groups.flat_map(|group| group.as_bytes().chunks(2)).map(byte).collect();
    bytes.ok_or("give two hexadecimal digits for each byte")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hex_reads_as_people_type_it() {
        for text in ["00ff1A", "0x00FF1a", " 00 ff\t1a\r\n", "00:ff:1a", "0x00, 0xff, 0x1a"] {
            assert_eq!(*parse_hex(text).unwrap(), [0, 0xff, 0x1a], "{text}");
        }
        for text in ["0", "0 0", "zz", "+1", "é"] {
            assert!(parse_hex(text).is_err(), "{text}");
        }
    }
}
