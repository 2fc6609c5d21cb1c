//! `mcast`: sends lines of text to a multicast group, or prints the datagrams that the group
//! receives. It uses the library's `Datagram` socket.

use std::io::{self, BufRead, Read};
use std::time::Duration;

use clap::{Args, Subcommand, value_parser};
use ibcm::{Address, Datagram, Gid, Group, Options, Pkey, PortSpace};
use serde_json::json;

use crate::format::hex;
use crate::values::{port_space, source, time};
use crate::{Context, Failure, Result};

/// How many datagrams may wait while the terminal is busy.
const BACKLOG: u32 = 1024;

#[derive(Subcommand)]
pub enum Role {
    /// Print each datagram as a line
    Recv {
        #[command(flatten)]
        group: Arguments,
        /// Stop after this many [default: go on until stopped]
        #[arg(long, short, value_parser = value_parser!(u64).range(1..))]
        count: Option<u64>,
    },
    /// Send each line of standard input as a datagram
    Send(Arguments),
}

#[derive(Args)]
pub struct Arguments {
    /// A multicast IP address, or gid:MGID
    #[arg(value_name = "GROUP", value_parser = source)]
    group: Address,
    /// The port space, which on InfiniBand decides the group's GID and Q_Key
    #[arg(long, value_name = "SPACE", default_value = "udp", value_parser = port_space())]
    port_space: PortSpace,
    /// The local address, which selects the port: an IP address, or gid:GID [default: the first]
    #[arg(long, value_name = "ADDR", value_parser = source)]
    source: Option<Address>,
    /// On InfiniBand, the partition, in hex
    #[arg(long, value_name = "P_KEY")]
    pkey: Option<Pkey>,
    /// With a GID as the source, the Q_Key, in hex
    #[arg(long, value_name = "Q_KEY", value_parser = qkey)]
    qkey: Option<u32>,
    /// How long to wait for the join
    #[arg(long, short = 'w', value_name = "TIME", default_value = "15", value_parser = time)]
    timeout: Duration,
}

fn qkey(text: &str) -> std::result::Result<u32, &'static str> {
    u32::from_str_radix(text.trim_start_matches("0x"), 16).map_err(|_| "give up to 8 hex digits")
}

impl Arguments {
    fn bind(&self, context: &Context, receives: u32) -> Result<Datagram> {
        let options =
            Options::new().port_space(self.port_space).timeout(self.timeout).messages(receives);
        let options = self.pkey.into_iter().fold(options, Options::pkey);
        let options = self.qkey.into_iter().fold(options, Options::qkey);
        Ok(Datagram::bind_with(
            &context.open()?,
            self.source.unwrap_or(self.group.wildcard()),
            &options,
        )?)
    }
}

pub fn run(context: &Context, role: &Role) -> Result<()> {
    match role {
        Role::Recv { group, count } => match receive(context, group, *count) {
            Err(Failure::Interrupted) if count.is_none() => Ok(()),
            outcome => outcome,
        },
        Role::Send(group) => send(context, group),
    }
}

fn receive(context: &Context, given: &Arguments, count: Option<u64>) -> Result<()> {
    let socket = given.bind(context, BACKLOG)?;
    let Group { gid, lid, qkey, .. } = socket.join(given.group)?;
    let name = given
        .group
        .ip()
        .filter(|ip| !ip.is_unspecified())
        .map_or(Gid::to_string(&gid), |ip| ip.to_string());
    let json = json!({ "listening": [name], "mgid": gid.to_string(), "mlid": lid.0, "qkey": qkey });
    context.notice(
        format!("listening on {name}: MGID {gid}, MLID {:#x}, Q_Key {qkey:#x}", lid.0),
        json,
    );
    let mut datagram = [0; 4096];
    for _ in 0..count.unwrap_or(u64::MAX) {
        let (length, sender) = socket.recv_from(&mut datagram)?;
        let (bytes, text) = (&datagram[..length], printable(&datagram[..length]));
        context.result(
            &text,
            json!({ "from": sender.to_string(), "text": text, "data": hex(bytes) }),
        )?;
    }
    Ok(())
}

/// Escapes whatever could control a terminal or start a new line, and keeps other text as it is.
fn printable(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '\'' | '"' | '\t' => text.push(character),
                other => text.extend(other.escape_debug()),
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

fn send(context: &Context, given: &Arguments) -> Result<()> {
    let socket = given.bind(context, 1)?;
    let limit = socket.join_send_only(given.group)?.mtu.bytes().unwrap_or(0).min(socket.mtu());
    let (mut input, mut line) = (io::stdin().lock(), Vec::new());
    for number in 1_u64.. {
        line.clear();
        let read = input.by_ref().take((limit + "\r\n".len()) as u64).read_until(b'\n', &mut line);
        if read.map_err(|cause| Failure::Terminal("read standard input", cause))? == 0 {
            break;
        }
        let text = line
            .strip_suffix(b"\n")
            .map_or(&line[..], |text| text.strip_suffix(b"\r").unwrap_or(text));
        if text.len() > limit {
            let cause = io::Error::other(format!(
                "line {number} exceeds the MTU of {limit} bytes; split it"
            ));
            return Err(Failure::Terminal("send standard input", cause));
        }
        socket.send_to(text, given.group)?;
    }
    // The signal that stops us often ends the input too.
    if context.is_stopped() { Err(Failure::Interrupted) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_not_plain_text_is_escaped() {
        assert_eq!(printable("it's \"fine\", né".as_bytes()), "it's \"fine\", né");
        assert_eq!(printable(b"\x1b[2J\n\0\xff\\"), r"\u{1b}[2J\n\0\xff\\");
    }
}
