//! `bench latency` and `bench bandwidth`: perftest's measurements, on a connection for each size.
//!
//! The client sends a `plan` in its REQ, and `server` follows it. Both ends hold a `link`, on which
//! `latency` or `bandwidth` runs.

mod bandwidth;
mod latency;
mod link;
mod plan;
mod server;

use std::time::Duration;

use clap::{ArgGroup, Args, value_parser};
use ibcm::{Options, Target};
use link::Link;
use plan::{MAX_DEPTH, MAX_INLINE, MAX_MESSAGES, MAX_SIZE, Measure, Operation, Plan, require_fit};
use serde_json::json;

use super::progress;
use crate::failure::invalid;
use crate::tuning::ConnectionOptions;
use crate::values::{bytes, listen_address, size};
use crate::{Context, Result};

/// perftest's RNR timer.
const RNR_PAUSE: Duration = Duration::from_micros(640);

#[derive(Args)]
#[command(group = ArgGroup::new("role").required(true))]
pub struct Arguments {
    /// An `ibcmctl bench latency --listen` or `bench bandwidth --listen`; either serves both
    #[arg(value_name = "HOST:PORT", group = "role")]
    peer: Option<Target>,
    /// Serve clients until stopped
    #[arg(long, short, value_name = "[ADDR:]PORT", value_parser = listen_address, group = "role")]
    listen: Option<Target>,
    /// How the bytes move
    #[arg(long, short, conflicts_with = "listen", value_enum, default_value_t = Operation::Send)]
    operation: Operation,
    /// The bytes in each message: 4096, a list such as 64,4K,1M, or all (2 to 8M)
    /// [default: 2 for latency; 64K for bandwidth, or with ud the MTU]
    #[arg(long, short, conflicts_with = "listen", value_name = "BYTES", value_parser = sizes)]
    size: Option<Sizes>,
    /// How many messages of each size
    #[arg(long, short, conflicts_with = "listen", default_value_t = 1000)]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(MAX_MESSAGES)))]
    count: u32,
    /// Copy sends and writes of up to this many bytes into their requests
    #[arg(long, conflicts_with = "listen", value_name = "BYTES", default_value_t = 0)]
    #[arg(value_parser = size(0..=MAX_INLINE))]
    inline: u32,
    #[command(flatten)]
    tuning: ConnectionOptions,
}

#[derive(Args)]
pub struct Streaming {
    /// How many requests to have outstanding; fewer if their buffers would pass 4 MiB
    #[arg(long, conflicts_with = "listen", value_name = "COUNT", default_value_t = 128)]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(MAX_DEPTH)))]
    depth: u32,
    /// Signal one request in this many; limited to half the depth
    #[arg(long, conflicts_with = "listen", value_name = "COUNT", default_value_t = 64)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    signal_every: u32,
    #[command(flatten)]
    common: Arguments,
}

#[derive(Clone)]
enum Sizes {
    All,
    Listed(Vec<u32>),
}

fn sizes(text: &str) -> std::result::Result<Sizes, &'static str> {
    let one = |word| bytes(word).filter(|size| (1..=MAX_SIZE).contains(size));
    let listed = || text.split(',').map(one).collect::<Option<_>>().map(Sizes::Listed);
    let sizes = if text == "all" { Some(Sizes::All) } else { listed() };
    sizes.ok_or("give sizes from 1 to 8M, such as 64,4K,1M, or all")
}

pub fn latency(context: &Context, arguments: &Arguments) -> Result<()> {
    run(context, arguments, Measure::Latency, 1, 1)
}

pub fn bandwidth(context: &Context, arguments: &Streaming) -> Result<()> {
    run(context, &arguments.common, Measure::Bandwidth, arguments.depth, arguments.signal_every)
}

fn run(
    context: &Context,
    given: &Arguments,
    measure: Measure,
    depth: u32,
    signal_every: u32,
) -> Result<()> {
    let Arguments { operation, count, inline, tuning: ConnectionOptions { timeout, .. }, .. } =
        *given;
    let options = given.tuning.over(Options::new().rnr_delay(RNR_PAUSE));
    let peer = match (&given.listen, &given.peer) {
        (Some(address), _) => return server::run(context, address, &options, timeout),
        (None, peer) => peer.as_ref().expect("the parser requires a role"),
    };
    if inline > 0 && !operation.can_be_inline() {
        return Err(invalid(format!("--inline is for send and write, not {operation}")));
    }
    let stack = context.open()?;
    let route = stack.route(peer, &options)?;
    let (peer, max) = (route.peer_address(), operation.max_size(route.path().mtu));
    drop(route);
    let sizes = match (&given.size, measure) {
        (Some(Sizes::Listed(sizes)), _) => sizes.clone(),
        (Some(Sizes::All), _) => (1..=max.ilog2()).map(|power| 1 << power).collect(),
        (None, Measure::Latency) => vec![2],
        (None, Measure::Bandwidth) => vec![max.min(1 << 16)],
    };
    sizes.iter().try_for_each(|&size| require_fit(size, max))?;

    for (position, size) in sizes.into_iter().enumerate() {
        let plan = Plan::new(measure, operation, size, count, depth, inline);
        let mut link = Link::connect(stack.route(peer, &options)?, plan, timeout)?;
        let bar = progress::bar(context, count.into()).with_message(format!("{size} bytes"));
        let (head, (cells, mut figures)) = match measure {
            Measure::Latency => (latency::HEAD, latency::run_client(&mut link, &bar)?),
            Measure::Bandwidth => {
                (bandwidth::HEAD, bandwidth::run_client(&mut link, signal_every, &bar)?)
            }
        };
        drop(bar);
        link.disconnect();
        if position == 0 {
            context.line(format_args!("{:>8}{:>13}{head}", "#bytes", "#iterations"))?;
        }
        let mut json = json!({
            "operation": operation.to_string(), "bytes": size, "iterations": count,
            "inline": plan.is_inline,
        });
        json.as_object_mut().expect("it is one").append(&mut figures);
        context.result(format_args!("{size:>8}{count:>13}{cells}"), json)?;
    }
    Ok(())
}
