//! The process that the caller of `run` sees. It forwards signals to the program through the
//! `supervisor`, and exits with the program's status or dies by the same signal.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};
use std::thread;

use ibcm::ErrorKind;
use rustix::process::{DumpableBehavior, Pid, WaitOptions, set_dumpable_behavior, waitpid};
use zerocopy::IntoBytes;

use super::supervisor::{ExitReport, READY};
use super::system;
use crate::{Failure, Result};

pub fn run(supervisor: Pid, mut stream: UnixStream, inherited: Vec<OwnedFd>) -> Result<ExitCode> {
    // Until there is a program to take them, signals end this process.
    if stream.read_exact(&mut [0]).is_err() {
        let has_said_why = reap(supervisor).is_none_or(|status| status.code().is_some());
        return Err(if has_said_why { Failure::InResult } else { supervisor_lost() });
    }
    system::block_signals();
    let to_supervisor = stream.try_clone()?;
    // A pipe must close when the program closes it.
    drop(inherited);
    system::redirect_to_null(&[libc::STDIN_FILENO, libc::STDOUT_FILENO])?;
    stream.write_all(&READY)?;
    thread::Builder::new().spawn(move || forward_signals(to_supervisor))?;

    let mut exit = ExitReport::default();
    stream.read_exact(exit.as_mut_bytes()).map_err(|_| supervisor_lost())?;
    if exit.lingers == 0 {
        reap(supervisor);
    }
    let status = ExitStatus::from_raw(exit.status);
    if let Some(signal) = status.signal() {
        // A core dump of ours would replace the program's.
        let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
        system::terminate_by_signal(signal);
    }
    // The first process of a PID namespace survives its own signals.
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(code.map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8)))
}

fn forward_signals(mut to_supervisor: UnixStream) {
    loop {
        let received = system::next_signal();
        if received.signal != libc::SIGCHLD {
            // The program may have ended.
            let _ = to_supervisor.write_all(received.as_bytes());
        }
        // A shell knows that its job has stopped only when this process has.
        if [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU].contains(&received.signal) {
            system::raise_unblocked(received.signal);
        }
    }
}

fn reap(supervisor: Pid) -> Option<ExitStatus> {
    let (_, status) = waitpid(Some(supervisor), WaitOptions::empty()).ok()??;
    Some(ExitStatus::from_raw(status.as_raw()))
}

fn supervisor_lost() -> Failure {
    let cause = "the program's broker was killed; the program may still be running";
    Failure::Setup(ErrorKind::Other, cause.into())
}
