//! The command `ibcm-sim`, which runs the simulation and the search for longer than the tests do,
//! and prints the state table.

use std::process::ExitCode;

use clap::Parser;
use ibcm_sim::{Bounds, Scenario, Totals, search, simulate};

/// Checks ibcm's connection state machine on a bad network.
#[derive(Parser)]
enum Command {
    /// Runs seeded worlds of 8 hosts, 200 connects and 20 lookups each.
    Simulate {
        /// The first world's seed. The others count up from it.
        #[arg(long, default_value_t = 0)]
        seed: u64,
        /// How many worlds.
        #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u64).range(1..))]
        worlds: u64,
        /// The percentage of packets lost [default: 0 to 30, by the seed].
        #[arg(long, value_parser = clap::value_parser!(u8).range(..=100))]
        loss: Option<u8>,
        /// Adds crashes, reboots and random calls.
        #[arg(long)]
        chaos: bool,
    },
    /// Tries every order of events between one connection's two ends.
    Search(Bounds),
    /// Prints docs/states.md.
    States,
}

fn run(command: Command) -> Result<(), String> {
    match command {
        Command::Simulate { seed, worlds, loss, chaos } => {
            let mut total = Totals::default();
            for world in 0..worlds {
                total += simulate(Scenario { loss, chaos }, seed.wrapping_add(world))?;
            }
            let Totals { connects, connected, lookups, resolved, sent, lost, crashes, stale } =
                total;
            let share = 100.0 * connected as f64 / connects as f64;
            println!("{connected} of {connects} connected ({share:.4}%), and no check broke");
            println!("{resolved} of {lookups} lookups answered");
            println!("{sent} MADs, {lost} lost; {crashes} crashes, {stale} stale rejects");
        }
        Command::Search(bounds) => {
            let searched = search(bounds)?;
            println!("{} states, {} steps, and no check broke", searched.states, searched.steps);
        }
        Command::States => print!("{}", search(Bounds::QUICK)?.table),
    }
    Ok(())
}

fn main() -> ExitCode {
    run(Command::parse()).map_or_else(
        |broken| {
            eprintln!("{broken}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
