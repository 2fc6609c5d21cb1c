//! The client of `ping`. It offers each payload for the server to read and write back, verifies the
//! result, and prints statistics as ping(8) does.

use std::time::{Duration, Instant};

use ibcm::{Access, Connection, Exposed, Options, Target};
use serde_json::json;

use super::Arguments;
use super::protocol::{advertise, next_advert, payload};
use super::times::Times;
use crate::format::milliseconds;
use crate::{Context, Failure, Result, teardown};

pub fn run(context: &Context, peer: &Target, options: &Options, given: &Arguments) -> Result<()> {
    let stack = context.open()?;
    let start = Instant::now();
    let connection = stack.connect_with(peer, options)?;
    let connect_ms = milliseconds(start.elapsed());
    let (address, size, mtu) = (connection.peer_address(), given.size, connection.path().mtu);
    context.line(format_args!(
        "PING {address} from {}: {size} bytes of data, MTU {mtu}, connected in {connect_ms:.3} ms",
        connection.local_address()
    ))?;

    let mut times = Times::default();
    let outcome = match Pinger::new(&connection, given)?.run(context, &mut times) {
        Err(Failure::Interrupted) if times.count > 0 => Ok(()),
        outcome => outcome,
    };
    teardown::disconnect(&connection);

    let (received, sent) = (times.count, times.count + u64::from(outcome.is_err()));
    let (rtt_line, rtt) = times.report();
    let text = format!(
        "\n--- {address} ping statistics ---\n{sent} pings transmitted, {received} received and verified{rtt_line}"
    );
    let json = json!({
        "peer": address.to_string(),
        "size": size,
        "mtu": mtu.bytes(),
        "connect_ms": connect_ms,
        "transmitted": sent,
        "received": received,
        "rtt_ms": rtt,
    });
    outcome.and(context.result(text, json))
}

struct Pinger<'a> {
    connection: &'a Connection,
    given: &'a Arguments,
    source: Exposed,
    sink: Exposed,
}

impl<'a> Pinger<'a> {
    fn new(connection: &'a Connection, given: &'a Arguments) -> Result<Self> {
        let expose = |access| connection.domain().expose(given.size as usize, access);
        let (source, sink) = (expose(Access::REMOTE_READ)?, expose(Access::REMOTE_WRITE)?);
        Ok(Self { connection, given, source, sink })
    }

    fn run(&self, context: &Context, times: &mut Times) -> Result<()> {
        let Arguments { count, size, interval, .. } = *self.given;
        let pause = interval.unwrap_or(Duration::from_secs(count.is_none().into()));
        let peer = self.connection.peer_address();
        for sequence in 0..count.unwrap_or(u64::MAX) {
            if sequence > 0 {
                // A signal or a disconnect ends this pause early, and the next ping reports it.
                self.connection.wait_closed(pause);
            }
            let time = milliseconds(self.ping(sequence)?);
            times.add(time);
            context
                .line(format_args!("{size} bytes from {peer}: seq={sequence} time={time:.3} ms"))?;
        }
        Ok(())
    }

    fn ping(&self, sequence: u64) -> Result<Duration> {
        let (peer, timeout) = (self.connection.peer_address(), self.given.tuning.timeout);
        let sent = payload(sequence, self.source.len());
        // The sink starts with every byte wrong, so that a missing write cannot pass.
        let mut echo: Vec<u8> = sent.iter().map(|byte| !byte).collect();
        self.source.write_at(0, &sent)?;
        self.sink.write_at(0, &echo)?;

        let start = Instant::now();
        for memory in [&self.source, &self.sink] {
            advertise(self.connection, memory.remote(), timeout)?;
            next_advert(self.connection, timeout)?.ok_or_else(|| {
                Failure::Peer(format!(
                    "{peer} disconnected during ping {sequence}; see its log, and for rping its -S and -C"
                ))
            })?;
        }
        let time = start.elapsed();

        self.sink.read_at(0, &mut echo)?;
        match sent.iter().zip(&echo).position(|(sent, echoed)| sent != echoed) {
            None => Ok(time),
            Some(at) => Err(Failure::Peer(format!(
                "ping {sequence} came back from {peer} changed, from byte {at} on"
            ))),
        }
    }
}
