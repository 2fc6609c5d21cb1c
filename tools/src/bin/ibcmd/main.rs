//! `ibcmd`: the broker, which shares a host's RDMA ports among processes.
//!
//! The work is done by `ibcm_broker::Server`. This program gives it its settings, drops the
//! privileges that tracing needed, serves metrics, tells systemd when it is ready, and stops it on
//! a signal.

#![deny(unsafe_code)]

mod cli;
mod group;
mod http;
mod modules;

use std::net::{SocketAddr, TcpListener};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{self, UnixDatagram};
use std::process::{self, ExitCode};
use std::time::Duration;
use std::{io, thread};

use clap::Parser;
use cli::{Cli, Result};
use ibcm_broker::Server;
use ibcm_host::ClassChoice;
use ibcm_mad::tracer::{Scope, Tracer};
use ibcm_tools::manuals;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tracing::{Level, info, warn};

/// How long stopping may take. It can block on a log that nobody reads.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

fn main() -> ExitCode {
    manuals::write_if_asked::<Cli>(8);
    let cli = Cli::parse();
    let levels = [Level::INFO, Level::DEBUG, Level::TRACE];
    tracing_subscriber::fmt()
        .with_max_level(levels[usize::from(cli.verbose).min(levels.len() - 1)])
        .with_target(false)
        .with_writer(io::stderr)
        .log_internal_errors(false)
        .init();
    let Err(error) = run(&cli) else { return ExitCode::SUCCESS };
    tracing::error!("{error}");
    ExitCode::FAILURE
}

fn run(cli: &Cli) -> Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        warn!("cannot raise the limit on descriptors, which bounds the clients: {error}");
    }
    let scrapers = cli.metrics.map(listen_for_scrapers).transpose()?;
    let socket = cli.socket.clone().unwrap_or_else(ibcm_broker::socket_path);
    let mut settings = cli.settings()?;
    // Attach the tracer while we have the privileges. A device that ib_cm owns may appear later.
    let may_need_tracer = !matches!(settings.class, ClassChoice::Own | ClassChoice::BesideKernel);
    settings.tracer = may_need_tracer.then(|| Tracer::attach(Scope::Answers));
    drop_tracing_privileges()?;
    let server = Server::open(settings, &socket, cli.group)?;

    if let Some(listener) = scrapers {
        info!("metrics are at http://{}/metrics", listener.local_addr()?);
        let metrics = server.metrics();
        thread::Builder::new().spawn(move || http::serve(&listener, move || metrics.text()))?;
    }
    let stopper = server.stopper();
    thread::Builder::new().spawn(move || {
        signals.forever().next();
        stopper.stop();
        thread::sleep(STOP_TIMEOUT);
        process::exit(1)
    })?;

    let about = server.about();
    let ports: Vec<_> = about.ports.into_iter().map(|port| port.name).collect();
    let manner = if about.beside_kernel { " beside the kernel's CM" } else { "" };
    let state = format!("serving {}{manner} on {}", ports.join(", "), socket.display());
    info!("{state}");
    if let Err(error) = announce_readiness(&state) {
        warn!("cannot tell NOTIFY_SOCKET that the broker is ready: {error}");
    }
    server.run()?;
    info!("stopped");
    Ok(())
}

/// Drops `CAP_BPF` and `CAP_PERFMON`. Each thread has its own capabilities, so call this before any
/// thread starts.
fn drop_tracing_privileges() -> io::Result<()> {
    let (mut own, unwanted) = (capabilities(None)?, CapabilitySet::BPF | CapabilitySet::PERFMON);
    if own.permitted.intersects(unwanted) {
        [own.effective, own.permitted, own.inheritable] =
            [own.effective, own.permitted, own.inheritable].map(|set| set - unwanted);
        set_capabilities(None, own)?;
    }
    Ok(())
}

fn listen_for_scrapers(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address)
        .map_err(|error| format!("cannot offer metrics at {address}: {error}").into())
}

/// Tells systemd that the broker is ready, as sd_notify(3) does.
fn announce_readiness(state: &str) -> io::Result<()> {
    let Some(name) = ibcm_host::variable("NOTIFY_SOCKET") else { return Ok(()) };
    let manager = match name.as_bytes().strip_prefix(b"@") {
        Some(name) => net::SocketAddr::from_abstract_name(name)?,
        None => net::SocketAddr::from_pathname(&name)?,
    };
    let message = format!("READY=1\nSTATUS={state}\n");
    UnixDatagram::unbound()?.send_to_addr(message.as_bytes(), &manager).map(drop)
}
