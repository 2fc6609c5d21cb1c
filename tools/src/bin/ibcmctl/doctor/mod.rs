//! `doctor`: says what is wrong with this host, what fixes it, and in which ways ibcm can run.
//!
//! It changes nothing. It never takes a port's CM class, since a program that started meanwhile
//! would fail.
//!
//! `host`, `port`, `soft` and `peer` run the checks on a `machine`. Each check gives a `finding`,
//! `ways` works out how ibcm can run on a port, and `report` prints it all.

mod broker;
mod broker_state;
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

use std::ffi::OsString;

pub use finding::printable;
use ibcm::Devices;
use ibcm_host::variable;
use machine::Machine;
use report::{PortReport, Report};

use crate::{Context, Failure, Result};

#[derive(clap::Args)]
pub struct Arguments {
    /// Also check the route to this peer: an IP address, a name or a GID
    #[arg(value_name = "PEER")]
    peer: Option<String>,
}

/// `raw_device` is the value of `--device`, as it was typed.
pub fn run(context: &Context, given: &Arguments, raw_device: Option<OsString>) -> Result<()> {
    let machine = Machine::local(context.socket());
    let name = raw_device.or(variable("IBCM_DEVICE"));
    let name = name.map(|name| name.to_string_lossy().trim().to_owned());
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
    report.add_sudo_for(machine.uid);
    context.result(&report, report.to_json())?;
    if report.faults() == 0 { Ok(()) } else { Err(Failure::InResult) }
}

fn examine(machine: &Machine, named: &Devices, ports: &[ibcm::mad::port::HardwarePort]) -> Report {
    let host = host::examine(machine, named, !ports.is_empty());
    let mut ports: Vec<_> = ports.iter().map(|each| port::examine(machine, each)).collect();
    // Many hosts have a spare port with no cable. If one port works, the faults of the others are
    // only warnings.
    if ports.iter().any(PortReport::is_healthy) {
        for finding in ports.iter_mut().flat_map(|port| &mut port.findings) {
            finding.downgrade();
        }
    }
    Report { host, ports, peer: None }
}
