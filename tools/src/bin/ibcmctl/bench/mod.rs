//! `bench`: how quickly connections are made, and data moves.

mod connect;
mod samples;
mod transfer;

use clap::Subcommand;
use indicatif::{ProgressBar, ProgressStyle};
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
    setrlimit(Resource::Nofile, descriptors).ok();
    match measure {
        Measure::Connect(arguments) => connect::run(context, arguments),
        Measure::Latency(arguments) => transfer::latency(context, arguments),
        Measure::Bandwidth(arguments) => transfer::bandwidth(context, arguments),
    }
}

/// It shows only on a terminal, and never with `--json`.
fn progress(context: &Context, steps: u64) -> ProgressBar {
    let bar = if context.wants_json() { ProgressBar::hidden() } else { ProgressBar::new(steps) };
    let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len}");
    bar.with_style(style.expect("the template is well formed"))
        .with_finish(indicatif::ProgressFinish::AndClear)
}
