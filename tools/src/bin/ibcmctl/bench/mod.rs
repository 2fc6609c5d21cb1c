//! `bench`: how quickly connections are made, and data moves.

mod connect;
mod progress;
mod samples;
mod transfer;

use clap::Subcommand;
use rustix::process::{Resource, getrlimit, setrlimit};

use crate::{Context, Result};

#[derive(Subcommand)]
pub enum Measure {
    /// Connections a second, and the time of each step
    Connect(connect::Arguments),
    /// The time that one message takes, as in perftest
    Latency(transfer::Arguments),
    /// Bytes and messages a second, as in perftest
    Bandwidth(transfer::Streaming),
}

pub fn run(context: &Context, measure: &Measure) -> Result<()> {
    // Each connection holds a descriptor. Where the limit stays, running out says so.
    let mut descriptors = getrlimit(Resource::Nofile);
    descriptors.current = descriptors.maximum;
    let _ = setrlimit(Resource::Nofile, descriptors);
    match measure {
        Measure::Connect(arguments) => connect::run(context, arguments),
        Measure::Latency(arguments) => transfer::latency(context, arguments),
        Measure::Bandwidth(arguments) => transfer::bandwidth(context, arguments),
    }
}
