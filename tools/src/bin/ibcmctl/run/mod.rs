//! `run`: a program on our librdmacm, with a broker for it and its descendants.
//!
//! Where no broker is needed, this process becomes the program. Otherwise it stays as the
//! program's [`stand_in`], and forks a [`keeper`], which may outlive it.

mod folder;
mod keeper;
mod library;
mod ports;
mod program;
mod seat;
mod stand_in;
#[allow(unsafe_code)]
mod system;

use std::ffi::OsString;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use clap::{Args, ValueHint};
use ibcm::ErrorKind;
use ibcm_broker::Error;
use program::Program;

use crate::{Context, Failure, Result};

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

/// It forks, so the process must have no other thread.
pub fn run(context: &Context, arguments: &Arguments) -> Result<ExitCode> {
    let settings = ports::settings(context.global())?;
    let program = Program::new(context, &arguments.command, &library::find()?)?;
    if arguments.alone {
        return Ok(program.replace_this_process());
    }
    let obstacle = match ibcm_broker::about(&context.socket()) {
        Ok(Some(broker)) if ports::are_served(&settings, &broker) => {
            return Ok(program.replace_this_process());
        }
        Ok(_) => None,
        // That broker may be dead, or serve other ports.
        Err(obstacle @ (Error::Denied(_) | Error::OtherNamespace(_))) => Some(obstacle),
        Err(fault) => return Err(broker_failure(fault)),
    };
    let inherited = system::inherited_descriptors()?;
    let (to_keeper, to_stand_in) = UnixStream::pair()?;
    match system::fork()? {
        Some(keeper) => {
            drop(to_stand_in);
            stand_in::run(keeper, to_keeper, inherited)
        }
        None => {
            drop(to_keeper);
            let take_seat = || seat::take(context, settings, obstacle);
            keeper::run(context, program, take_seat, to_stand_in, inherited)
        }
    }
}

fn invalid(cause: impl ToString) -> Failure {
    Failure::Setup(ErrorKind::InvalidInput, cause.to_string())
}

fn broker_failure(fault: Error) -> Failure {
    ibcm::Error::from(ibcm_host::Error::from(fault)).into()
}
