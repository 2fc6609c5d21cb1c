//! `ping --ud`: datagrams, which our listener echoes.
//!
//! udaddy replies only after it has received all the datagrams that it expects, and does not echo
//! their bytes. So a ping does not wait for the previous reply, and a reply that is not an echo is
//! counted for the oldest unanswered ping.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ibcm::{Datagram, ErrorKind, Options, Peer, Target};
use serde_json::json;

use super::Arguments;
use super::protocol::payload;
use super::times::Times;
use crate::format::milliseconds;
use crate::{Context, Failure, Result};

/// With an interval of zero, how long to wait for a reply before sending the next ping.
const BRIEF_WAIT: Duration = Duration::from_millis(200);
/// How long the last replies are awaited, unless the timeout is shorter.
const LAST_WAIT: Duration = Duration::from_secs(5);
/// The most pings that await a reply. Beyond that, the oldest counts as lost.
const MAX_UNANSWERED: usize = 1024;

pub fn echo(context: &Context, address: &Target, options: &Options) -> Result<()> {
    let socket = Datagram::bind_with(&context.open()?, address, options)?;
    let local = socket.reachable_address().to_string();
    context.notice(format!("listening on {local}"), json!({ "listening": [local] }));
    let (mut datagram, mut echoed) = ([0; 4096], 0_u64);
    loop {
        let (length, sender) = match socket.recv_from(&mut datagram) {
            Err(error) if error.kind() == ErrorKind::Stopped => {
                return context
                    .result(format_args!("{echoed} pings answered"), json!({ "pings": echoed }));
            }
            outcome => outcome?,
        };
        match socket.send_to(&datagram[..length], &sender) {
            Ok(()) => echoed += 1,
            Err(error) => tracing::warn!("no reply to {sender}: {error}"),
        }
    }
}

pub fn ping(
    context: &Context,
    target: &Target,
    options: &Options,
    given: &Arguments,
) -> Result<()> {
    let stack = context.open()?;
    let found = stack.resolve(target, options)?;
    let socket =
        Datagram::bind_with(&stack, found.local.with_port(0), &options.clone().pkey(found.pkey))?;
    let start = Instant::now();
    let peer = socket.look_up(found.peer)?;
    let (address, size, lookup_ms) = (found.peer, given.size, milliseconds(start.elapsed()));
    context.line(format_args!(
        "PING {address} ({peer}): {size} bytes of data, looked up in {lookup_ms:.3} ms"
    ))?;

    let mut run = Run {
        context,
        socket,
        peer,
        size: size as usize,
        sent: 0,
        verified: 0,
        unanswered: VecDeque::new(),
        times: Times::default(),
    };
    let is_complete = match run.ping_all(given) {
        Err(Failure::Interrupted) if run.times.count > 0 => false,
        outcome => outcome.map(|()| true)?,
    };
    let Run { sent, verified, ref times, .. } = run;
    let (received, (rtt_line, rtt)) = (times.count, times.report());
    let text = format!(
        "\n--- {address} ping statistics ---\n{sent} pings transmitted, {received} received, {verified} verified{rtt_line}"
    );
    let json = json!({
        "peer": address.to_string(),
        "size": size,
        "mtu": run.socket.mtu(),
        "lookup_ms": lookup_ms,
        "transmitted": sent,
        "received": received,
        "verified": verified,
        "rtt_ms": rtt,
    });
    context.result(text, json)?;
    if is_complete && received < sent {
        return Err(Failure::Peer(format!(
            "{address} did not answer {} of {sent} pings",
            sent - received
        )));
    }
    Ok(())
}

struct Run<'a> {
    context: &'a Context,
    socket: Datagram,
    peer: Peer,
    size: usize,
    sent: u64,
    verified: u64,
    unanswered: VecDeque<(u64, Instant)>,
    times: Times,
}

impl Run<'_> {
    fn ping_all(&mut self, given: &Arguments) -> Result<()> {
        let pause = given.interval.unwrap_or(Duration::from_secs(given.count.is_none().into()));
        for sequence in 0..given.count.unwrap_or(u64::MAX) {
            if sequence > 0 {
                self.collect(if pause.is_zero() { BRIEF_WAIT } else { pause }, pause.is_zero())?;
            }
            if self.unanswered.len() == MAX_UNANSWERED {
                self.unanswered.pop_front();
            }
            self.unanswered.push_back((sequence, Instant::now()));
            let data = payload(sequence, self.size);
            // rdma-core's udaddy replies to the QPN in the immediate data.
            self.socket.send_to_with_immediate(&data, &self.peer, self.socket.qpn().0)?;
            self.sent += 1;
        }
        self.collect(given.tuning.timeout.min(LAST_WAIT), true)
    }

    /// Takes replies for `time`, or with `is_eager` only until no ping is unanswered.
    fn collect(&mut self, time: Duration, is_eager: bool) -> Result<()> {
        let (start, mut reply) = (Instant::now(), [0; 4096]);
        while !(is_eager && self.unanswered.is_empty()) {
            match self.socket.recv_from_timeout(&mut reply, time.saturating_sub(start.elapsed())) {
                Err(error) if error.kind() == ErrorKind::TimedOut => break,
                Err(error) => return Err(error.into()),
                Ok((length, sender)) if sender == self.peer => self.take(&reply[..length])?,
                Ok(_) => {}
            }
        }
        Ok(())
    }

    fn take(&mut self, reply: &[u8]) -> Result<()> {
        let echoed =
            self.unanswered.iter().position(|&(sequence, _)| payload(sequence, self.size) == reply);
        if echoed.is_none() && reply.starts_with(b"rdma-ping-") {
            // This is a duplicate or a corrupted echo, so it answers no ping.
            return Ok(());
        }
        let Some((sequence, sent_at)) = self.unanswered.remove(echoed.unwrap_or(0)) else {
            return Ok(());
        };
        let (time, peer, length) = (milliseconds(sent_at.elapsed()), &self.peer, reply.len());
        self.times.add(time);
        self.verified += u64::from(echoed.is_some());
        let note = if echoed.is_some() { "" } else { " (no echo)" };
        self.context.line(format_args!(
            "{length} bytes from {peer}: seq={sequence} time={time:.3} ms{note}"
        ))
    }
}
