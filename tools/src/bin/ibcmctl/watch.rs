//! `watch`: this host's CM traffic as it happens, the kernel's own included.
//!
//! It attaches an eBPF tracer to the kernel's MAD tracepoints, which needs privileges, and passes
//! what `ibcm_host::Watch` reads to the `printer`.

use std::io;
use std::time::Duration;

use ibcm::ErrorKind;
use ibcm::mad::port::HardwarePort;
use ibcm_host::Variables::Environment;
use ibcm_host::{Devices, Error, Watch, Watched};
use ibcm_mad::tracer::{Scope, TraceError, Tracer};
use ibcm_trace::{Captured, Endpoint, Observation, Time};
use serde_json::json;

use crate::failure::invalid;
use crate::printer::Printer;
use crate::{Context, Failure, Result};

/// How soon a signal is noticed.
const TICK: Duration = Duration::from_millis(100);
/// The most MADs read in one pass, so that a flood cannot keep the command from drawing or
/// stopping.
const MADS_PER_TICK: usize = 4096;

#[derive(clap::Args)]
#[command(after_help = "With -v, every field of each MAD is shown; with --json, one MAD a line.")]
pub struct Arguments {
    #[arg(from_global)]
    verbose: u8,
}

fn ports(context: &Context) -> Result<Vec<HardwarePort>> {
    let devices = Environment.devices(context.global().device.clone()).map_err(invalid)?;
    let mut ports = HardwarePort::all()?;
    ports.retain(|port| devices.has(port.device(), port.number()));
    match devices {
        _ if !ports.is_empty() => Ok(ports),
        Devices::Hardware { name, .. } => Err(ibcm::Error::from(Error::UnknownDevice(name)).into()),
        _ => {
            let cause = "only the ports of the kernel's RDMA devices can be watched; for a soft or ibsim device, give its process --capture";
            Err(Failure::Setup(ErrorKind::NoDevice, cause.into()))
        }
    }
}

fn explain(cause: TraceError) -> Failure {
    let kind = if matches!(cause, TraceError::NoPrivilege) {
        ErrorKind::PermissionDenied
    } else {
        ErrorKind::Unsupported
    };
    let cause = format!(
        "cannot watch, as {cause}; --capture on a program or on ibcmd still records ibcm's own MADs"
    );
    Failure::Setup(kind, cause)
}

fn captured(frame: u64, first: Duration, mad: Watched) -> Captured {
    let by_ip = || mad.gids.map(|gid| Endpoint::Ip(gid.to_ip()));
    let [source, destination] = mad.lids.map_or_else(by_ip, |lids| lids.map(Endpoint::Lid));
    let (time, observation) = (Time::from(mad.time) - first, Observation::default());
    Captured { frame, time, source, destination, observation, bytes: mad.bytes }
}

pub fn run(context: &Context, given: &Arguments) -> Result<()> {
    let (ports, tracer) = (ports(context)?, Tracer::attach(Scope::All).map_err(explain)?);
    let names: Vec<_> =
        ports.iter().map(|port| format!("{}:{}", port.device(), port.number())).collect();
    let capture = Environment.capture(context.global().capture.as_deref()).map_err(invalid)?;
    let watch = Watch::start(tracer, ports, capture)?;
    context.notice(format!("watching {}", names.join(", ")), json!({ "watching": names }));
    match follow(context, watch, Printer::new(context, given.verbose > 0).live()) {
        // A reader such as `head` has closed the pipe, which is no failure.
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.map_err(|cause| Failure::Terminal("write the MADs", cause)),
    }
}

fn follow(context: &Context, mut watch: Watch, mut printer: Printer) -> io::Result<()> {
    let mut first = None;
    loop {
        let (is_ending, before) = (context.is_stopped(), printer.mads);
        for _ in 0..MADS_PER_TICK {
            let Some(mad) = watch.take(is_ending)? else { break };
            printer.take(&captured(printer.mads + 1, *first.get_or_insert(mad.time), mad))?;
        }
        if let lost @ 1.. = watch.take_lost() {
            context.warn(format!("{lost} MADs came faster than they were read, and are missing"));
        }
        if is_ending {
            return printer.finish();
        }
        printer.show_paused()?;
        if printer.mads == before {
            watch.wait(TICK);
        }
    }
}
