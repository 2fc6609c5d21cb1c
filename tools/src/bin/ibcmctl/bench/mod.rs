//! `bench`: measures the rate of connections (`connect`), and latency and bandwidth (`transfer`).
//! Each measurement has a client and a `--listen` server.

mod connect;
mod progress;
mod samples;
mod transfer;

use clap::Subcommand;
use rustix::process::{Resource, getrlimit, setrlimit};

use crate::{Context, Result};

#[derive(Subcommand)]
pub enum Measure {
    /// Measure connections per second, and the time of each step
    Connect(connect::Arguments),
    /// Measure the time that one message takes, as perftest does
    Latency(transfer::Arguments),
    /// Measure bytes and messages per second, as perftest does
    Bandwidth(transfer::Streaming),
}

pub fn run(context: &Context, measure: &Measure) -> Result<()> {
    // Each connection holds a descriptor. If the limit cannot be raised, the call that runs out of
    // descriptors reports it.
    let mut descriptors = getrlimit(Resource::Nofile);
    descriptors.current = descriptors.maximum;
    let _ = setrlimit(Resource::Nofile, descriptors);
    match measure {
        Measure::Connect(arguments) => connect::run(context, arguments),
        Measure::Latency(arguments) => transfer::latency(context, arguments),
        Measure::Bandwidth(arguments) => transfer::bandwidth(context, arguments),
    }
}
