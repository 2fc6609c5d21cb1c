//! `doctor`: what is wrong with this host, what mends it, and in which ways ibcm can run.
//!
//! It only looks. It never takes a port's CM class, as a program that starts meanwhile would fail.

mod broker;
mod finding;
mod host;
mod infiniband;
mod link;
mod machine;
mod modules;
mod peer;
mod port;
mod report;
mod soft;
#[cfg(test)]
mod tests;
mod ways;

use std::env;

use clap::CommandFactory;
use ibcm::Devices;
use machine::Machine;
use report::{PortReport, Report};

use crate::cli::Cli;
use crate::{Context, Failure, Result};

#[derive(clap::Args)]
pub struct Arguments {
    /// Also check the way to this host: an IP address, a name or a GID
    #[arg(value_name = "PEER")]
    peer: Option<String>,
}

pub fn run(context: &Context, given: &Arguments) -> Result<()> {
    let machine = Machine::this_one(context.socket());
    let name = device_name();
    let devices =
        name.as_deref().map_or(Ok(Devices::All), str::parse).map_err(ibcm::Error::from)?;
    let soft_address = name.as_deref().and_then(soft::address_in);
    let (mut report, ports) = match &devices {
        Devices::Soft(_) => (Report::of(soft::examine(&machine, soft_address)), Vec::new()),
        Devices::Ibsim(node) => (Report::of(soft::simulated(node)), Vec::new()),
        hardware => {
            let ports = port::select(&machine, hardware)?;
            (examine(&machine, hardware, &ports), ports)
        }
    };
    if let Some(name) = &given.peer {
        let from = peer::Origin { context, machine: &machine, devices, soft_address, ports };
        report.peer = Some((name.clone(), from.examine(name)?));
    }
    report.privileged_as(machine.uid);
    context.result(&report, report.to_json())?;
    if report.faults() == 0 { Ok(()) } else { Err(Failure::InResult) }
}

/// As it was typed: [`Devices`] keeps a soft device's address to itself.
fn device_name() -> Option<String> {
    let flag = Cli::command()
        .get_matches()
        .get_raw("device")
        .and_then(|mut all| all.next().map(ToOwned::to_owned));
    let name = flag.or(env::var_os("IBCM_DEVICE").filter(|name| !name.is_empty()))?;
    Some(name.to_string_lossy().trim().to_owned())
}

fn examine(machine: &Machine, named: &Devices, ports: &[ibcm::mad::port::HardwarePort]) -> Report {
    let host = host::examine(machine, named, !ports.is_empty());
    let mut ports: Vec<_> = ports.iter().map(|each| port::examine(machine, each)).collect();
    // Many hosts have a spare port with no cable in it.
    if ports.iter().any(PortReport::is_sound) {
        ports.iter_mut().flat_map(|port| &mut port.findings).for_each(finding::Finding::excuse);
    }
    Report { host, ports, peer: None }
}
