//! The process that the caller sees: it takes the program's signals, and ends as the program did.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};
use std::thread;

use ibcm::ErrorKind;
use rustix::process::{DumpableBehavior, Pid, WaitOptions, set_dumpable_behavior, waitpid};
use zerocopy::IntoBytes;

use super::keeper::{Ending, READY};
use super::system;
use crate::{Failure, Result};

pub fn run(keeper: Pid, mut line: UnixStream, inherited: Vec<OwnedFd>) -> Result<ExitCode> {
    // Until there is a program to take them, signals end this process.
    if line.read_exact(&mut [0]).is_err() {
        let has_said_why = reap(keeper).is_none_or(|status| status.code().is_some());
        return Err(if has_said_why { Failure::InResult } else { keeper_lost() });
    }
    system::block_signals();
    let to_keeper = line.try_clone()?;
    // A pipe must close when the program closes it.
    drop(inherited);
    system::silence(&[libc::STDIN_FILENO, libc::STDOUT_FILENO])?;
    line.write_all(&READY)?;
    thread::Builder::new().spawn(move || pass_signals_on(to_keeper))?;

    let mut ending = Ending::default();
    line.read_exact(ending.as_mut_bytes()).map_err(|_| keeper_lost())?;
    if ending.lingers == 0 {
        reap(keeper);
    }
    let status = ExitStatus::from_raw(ending.status);
    if let Some(signal) = status.signal() {
        let _ours_would_replace_its_core = set_dumpable_behavior(DumpableBehavior::NotDumpable);
        system::die_of(signal);
    }
    // The first process of a PID namespace survives its own signals.
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(code.map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8)))
}

fn pass_signals_on(mut to_keeper: UnixStream) {
    loop {
        let delivery = system::next_signal();
        if delivery.signal != libc::SIGCHLD {
            let _the_program_may_have_ended = to_keeper.write_all(delivery.as_bytes());
        }
        // A shell knows that its job has stopped only when this process has.
        if [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU].contains(&delivery.signal) {
            system::suffer(delivery.signal);
        }
    }
}

fn reap(keeper: Pid) -> Option<ExitStatus> {
    let (_, status) = waitpid(Some(keeper), WaitOptions::empty()).ok()??;
    Some(ExitStatus::from_raw(status.as_raw()))
}

fn keeper_lost() -> Failure {
    let cause = "the program's broker was killed; the program may still be running";
    Failure::Setup(ErrorKind::Other, cause.into())
}
