//! `run`: runs a program on ibcm's librdmacm, with a broker for it and its descendants.
//!
//! On a soft device, with `--alone`, or if the host's broker serves the ports, this process simply
//! executes the program. Otherwise it forks. The child is the `supervisor`, which takes a `lease`
//! on a private broker and starts the program. The parent stays as the program's `proxy`, so that
//! the caller sees the program end even if the supervisor must go on serving its descendants.

mod folder;
mod lease;
mod library;
mod ports;
mod program;
mod proxy;
mod supervisor;
#[allow(unsafe_code)]
mod system;

pub use system::is_ignored;

use std::ffi::OsString;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use clap::{Args, ValueHint};
use ibcm_broker::Error;
use ibcm_host::Devices;
use program::Program;

use crate::failure::broker_failure;
use crate::{Context, Result};

#[derive(Args)]
pub struct Arguments {
    /// Start no broker: the first process to use a port has it to itself
    #[arg(long)]
    alone: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM",
          value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

/// Runs the command. It forks, so the process must have no other thread.
pub fn run(context: &Context, arguments: &Arguments) -> Result<ExitCode> {
    let settings = ports::settings(context.global())?;
    let is_soft = matches!(settings.devices, Devices::Soft(_));
    let program = Program::new(context, &arguments.command, library::variables(is_soft)?)?;
    if let Devices::Soft(config) = &settings.devices {
        // Try the address first, since the program would report a bad one with only an `errno`.
        if config.address().is_some() {
            ports::check(settings)?;
        }
        return Ok(program.replace_this_process());
    }
    if arguments.alone {
        return Ok(program.replace_this_process());
    }
    let host_broker_error = match ibcm_broker::about(&context.socket()) {
        Ok(Some(broker)) if ports::are_served(&settings, &context.socket(), &broker) => {
            return Ok(program.replace_this_process());
        }
        Ok(_) => None,
        // That broker may be dead, or serve other ports.
        Err(host_broker_error @ (Error::Denied(_) | Error::OtherNamespace(_))) => {
            Some(host_broker_error)
        }
        Err(error) => return Err(broker_failure(error)),
    };
    let inherited = system::inherited_descriptors()?;
    let (to_supervisor, to_proxy) = UnixStream::pair()?;
    match system::fork()? {
        Some(supervisor) => {
            drop(to_proxy);
            proxy::run(supervisor, to_supervisor, inherited)
        }
        None => {
            drop(to_supervisor);
            let take_lease = || lease::take(context, settings, host_broker_error);
            supervisor::run(context, program, take_lease, to_proxy, inherited)
        }
    }
}
