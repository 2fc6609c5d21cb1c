//! The program that `run` starts. Our global flags reach the library inside it as `IBCM_*`
//! variables.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{self, Path};
use std::process::{Command, ExitCode};

use ibcm_host::variable;
use rustix::process::Pid;

use super::ports;
use super::system::{self, SignalState};
use crate::failure::invalid;
use crate::{Context, Result};

/// The statuses that a shell gives.
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

pub struct Program<'a> {
    context: &'a Context,
    command: Command,
}

impl<'a> Program<'a> {
    pub fn new(
        context: &'a Context,
        words: &[OsString],
        for_loader: Vec<(&str, OsString)>,
    ) -> Result<Self> {
        let (name, arguments) = words.split_first().ok_or_else(|| invalid("name a program"))?;
        let (mut command, global) = (Command::new(name), context.global());
        command.args(arguments).envs(for_loader);
        system::restore_sigpipe(&mut command);

        let addresses: Vec<_> = global.addresses.iter().map(ports::address).collect();
        let level = if global.verbose > 1 { "trace" } else { "debug" };
        for (name, value) in [
            ("IBCM_DEVICE", global.device.as_ref().and_then(ports::name)),
            ("IBCM_ADDRESS", (!addresses.is_empty()).then(|| addresses.join(","))),
            ("IBCM_BESIDE_KERNEL", global.beside_kernel.then(|| "1".into())),
            ("IBCM_OWN_CLASS", global.own_class.then(|| "1".into())),
            ("IBCM_ROCE_V1", global.roce_v1.then(|| "1".into())),
            ("IBCM_LOG", (global.verbose > 0).then(|| level.into())),
        ] {
            command.envs(value.map(|value| (name, value)));
        }
        for (name, flag) in [
            ("IBCM_SOCKET", &global.socket),
            ("IBCM_HOSTS", &global.hosts),
            ("IBCM_CAPTURE", &global.capture),
        ] {
            // The program may change its working folder.
            let file = flag.clone().map(Into::into).or(variable(name));
            command.envs(file.map(path::absolute).transpose()?.map(|file| (name, file)));
        }
        Ok(Self { context, command })
    }

    pub fn use_broker(&mut self, socket: &Path) {
        self.command.env("IBCM_SOCKET", socket);
    }

    /// Removes the variables that our own broker acts on: it holds the addresses, and writes one
    /// capture for all its clients.
    pub fn leave_settings_to_broker(&mut self) {
        self.command.env_remove("IBCM_ADDRESS").env_remove("IBCM_CAPTURE");
    }

    /// Executes the program in place of this process. Returns only if that fails.
    pub fn replace_this_process(mut self) -> ExitCode {
        let cause = self.command.exec();
        self.report_failure(cause).into()
    }

    /// Starts the program as a child. On failure it prints why, and returns the exit status to use.
    pub fn start(mut self, signals: SignalState) -> std::result::Result<Pid, u8> {
        system::restore_signals(&mut self.command, signals);
        let child = self.command.spawn().map_err(|cause| self.report_failure(cause))?;
        Ok(Pid::from_child(&child))
    }

    fn report_failure(&self, cause: io::Error) -> u8 {
        let is_missing = cause.kind() == io::ErrorKind::NotFound;
        self.context
            .fail(&invalid(format!("cannot run {:?}: {cause}", self.command.get_program())));
        if is_missing { NOT_FOUND } else { NOT_EXECUTABLE }
    }
}
