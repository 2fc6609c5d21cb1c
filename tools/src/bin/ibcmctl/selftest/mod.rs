//! `selftest`: tests connections, the datapath, datagrams and multicast on a device, against itself
//! or a second host. It changes nothing on the host.
//!
//! `checks` is the client and `server` answers it, by the `protocol`. The `report` is meant to be
//! pasted into a bug report.

mod checks;
mod protocol;
mod report;
mod server;

use std::thread;

use ibcm::{Address, Gid, IbAddress, Stack, Target};
use report::Report;
use server::Server;

use crate::values::listen_address;
use crate::{Context, Failure, Result};

#[derive(clap::Args)]
pub struct Arguments {
    /// A host that runs `selftest --listen` [default: the device tests against itself]
    #[arg(value_name = "HOST:PORT")]
    peer: Option<Target>,
    /// Act as the second host for one run; `0.0.0.0` for every address, `[gid:::]` for every GID
    #[arg(long, value_name = "[ADDR:]PORT", value_parser = listen_address, conflicts_with = "peer")]
    listen: Option<Target>,
}

pub fn run(context: &Context, given: &Arguments) -> Result<()> {
    if let Some(address) = &given.listen {
        let (stack, listener) = context.listen_on_stack(address, &protocol::options())?;
        return Server::new(&stack, listener).serve();
    }
    let stack = context.open()?;
    let report = match &given.peer {
        Some(peer) => checks::run(&stack, peer, Report::new(&stack, "against a second host")),
        None => alone(&stack)?,
    };
    if context.is_stopped() {
        return Err(Failure::Interrupted);
    }
    context.result(&report, report.to_json())?;
    if report.failures() == 0 { Ok(()) } else { Err(Failure::InResult) }
}

fn alone(stack: &Stack) -> Result<Report> {
    let mut report = Report::new(stack, "alone");
    let by_ip = stack.addresses().first().map(|&ip| Address::from((ip, 0)));
    let own = by_ip.unwrap_or(IbAddress::new(Gid::default(), 0).into());
    let listening = || {
        // If no port is usable, report why. A listener on a wildcard would just wait.
        let obstacles: Option<Vec<_>> = stack.ports().into_iter().map(|it| it.obstacle).collect();
        obstacles.into_iter().flatten().next().map_or(Ok(()), Err).map_err(ibcm::Error::from)?;
        let listener = stack.listen_with(own, &protocol::options())?;
        let address = listener.addresses().first().copied().unwrap_or(listener.local_address());
        Ok((address, Server::new(stack, listener)))
    };
    match listening() {
        Ok((address, server)) => {
            // The thread ends when the stack stops, at the latest. Its failures show as failed
            // checks.
            thread::Builder::new().spawn(move || server.serve())?;
            return Ok(checks::run(stack, &address, report));
        }
        Err(failure) => report.add("connection", "listen", Err(failure)),
    }
    Ok(report)
}
