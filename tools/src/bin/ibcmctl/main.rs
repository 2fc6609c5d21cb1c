//! `ibcmctl`: test, inspect and use RDMA connections from the command line.
//!
//! `cli` defines the commands, and most have a module of their own name. `lookup` has `resolve` and
//! `path`, and `pipe` has `listen` and `connect`. Each command gets a `Context`, and returns a
//! `Failure` if it fails. `global`, `tuning` and `values` hold the flags that commands share.

#![deny(unsafe_code)]

mod bench;
mod cli;
mod context;
mod decode;
mod demo;
mod devices;
mod doctor;
mod failure;
mod format;
mod global;
mod lookup;
mod mcast;
mod ping;
mod pipe;
mod printer;
mod private_data;
mod probe;
mod replay;
mod run;
mod selftest;
mod status;
mod teardown;
mod tuning;
mod values;
mod watch;

use std::process::ExitCode;
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, thread};

use clap::Parser;
use cli::{Cli, Command};
use context::Context;
use failure::{Failure, Result};
use ibcm_tools::manuals;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tracing::Level;

/// How long a command has to print its summary after a signal. One that is blocked on a pipe never
/// finishes, so the wait needs a limit.
const GRACE: Duration = Duration::from_secs(1);

fn main() -> ExitCode {
    manuals::write_if_asked::<Cli>(1);
    let Cli { global, command } = Cli::parse();
    let levels = [Level::WARN, Level::DEBUG, Level::TRACE];
    let level = levels[usize::from(global.verbose).min(levels.len() - 1)];
    tracing_subscriber::fmt()
        .with_max_level(level)
        .with_target(false)
        .with_writer(io::stderr)
        .log_internal_errors(false)
        .init();

    let context = Arc::new(Context::new(global));
    // `run` forks, so it must start before any thread does.
    if let Command::Run(arguments) = &command {
        return run::run(&context, arguments).unwrap_or_else(|failure| context.fail(&failure));
    }
    let outcome = run_until_signalled(&context, command);
    context.stop();
    outcome.map_or_else(|failure| context.fail(&failure), |()| ExitCode::SUCCESS)
}

/// Runs the command on a thread, while this thread waits for a signal. A signal stops the stacks,
/// which ends the command's blocked calls.
fn run_until_signalled(context: &Arc<Context>, command: Command) -> Result<()> {
    // Under `nohup`, SIGHUP is ignored and must stay so.
    let hang_up = Some(SIGHUP).filter(|&signal| !run::is_ignored(signal));
    let mut signals = Signals::new([SIGINT, SIGTERM].into_iter().chain(hang_up))?;
    let (done, outcome) = mpsc::channel();
    let (shared, guard) = (context.clone(), SignalsGuard(signals.handle()));
    thread::Builder::new().spawn(move || {
        // Dropping it ends the wait for signals, even after a panic.
        let _guard = guard;
        let _ = done.send(run(&shared, command));
    })?;
    if signals.forever().next().is_some() {
        // Even shutting down can block, on a log that nobody reads.
        let _ = thread::Builder::new().spawn(|| {
            thread::sleep(4 * GRACE);
            std::process::exit(1)
        });
        context.stop();
    }
    outcome.recv_timeout(GRACE).unwrap_or(Err(Failure::Interrupted))
}

struct SignalsGuard(signal_hook::iterator::Handle);

impl Drop for SignalsGuard {
    fn drop(&mut self) {
        self.0.close();
    }
}

fn run(context: &Context, command: Command) -> Result<()> {
    match command {
        Command::Demo => demo::run(context),
        Command::Devices => devices::run(context),
        Command::Doctor(arguments) => doctor::run(context, &arguments, cli::raw_device()),
        Command::Run(_) => unreachable!("it has the main thread, and its own way with signals"),
        Command::Selftest(arguments) => selftest::run(context, &arguments),
        Command::Status => status::run(context),
        Command::Resolve(arguments) => lookup::resolve(context, &arguments),
        Command::Path { lookup, all } => lookup::path(context, &lookup, all),
        Command::Ping(arguments) => ping::run(context, &arguments),
        Command::Bench(measure) => bench::run(context, &measure),
        Command::Mcast(role) => mcast::run(context, &role),
        Command::Probe(arguments) => probe::run(context, &arguments),
        Command::Decode(arguments) => decode::run(context, &arguments),
        Command::Watch(arguments) => watch::run(context, &arguments),
        Command::Replay(arguments) => replay::run(context, &arguments),
        Command::Listen { address, tuning } => pipe::listen(context, &address, &tuning),
        Command::Connect { peer, tuning } => pipe::connect(context, &peer, &tuning),
    }
}
