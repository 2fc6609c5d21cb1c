//! The program's parent. It adopts every orphan, and so knows when the last descendant has ended.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{self, ExitCode};
use std::sync::{Arc, mpsc};
use std::thread;

use ibcm_sys::Mutex;
use rustix::io::Errno;
use rustix::process::{
    Pid, Resource, Rlimit, WaitOptions, getpid, getrlimit, set_child_subreaper, setrlimit, setsid,
    wait,
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::program::Program;
use super::seat::{Broker, Seat};
use super::system::{self, Delivery};
use crate::{Context, Result};

/// The keeper's first byte, and the stand-in's answer once it catches signals. Then the stand-in
/// sends each [`Delivery`], and the keeper one [`Ending`].
pub const READY: [u8; 1] = [1];

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Ending {
    /// As `wait` gives it.
    pub status: i32,
    /// Not 0 if the keeper goes on. Otherwise it is about to exit.
    pub lingers: i32,
}

/// A failure before [`READY`] is the keeper's to report.
pub fn run(
    context: &Context,
    mut program: Program,
    take_seat: impl FnOnce() -> Result<Option<(Seat, Option<Broker>)>>,
    mut line: UnixStream,
    inherited: Vec<OwnedFd>,
) -> Result<ExitCode> {
    let signals = system::block_signals();
    set_child_subreaper(Some(getpid())).map_err(io::Error::from)?;
    let (seat, broker) = take_seat()?.unzip();
    let broker = broker.flatten();
    seat.iter().for_each(|seat| program.use_broker(&seat.socket()));
    if broker.is_some() {
        program.leave_settings_to_broker();
    }

    let is_wanted = line.write_all(&READY).and_then(|()| line.read_exact(&mut [0])).is_ok();
    let started = if is_wanted { program.start(signals) } else { Err(1) };
    let status = started.map_or_else(
        |code| Ok(i32::from(code) << 8),
        |program| detach(inherited).and_then(|()| attend(program, &line)),
    );
    let status = status.unwrap_or_else(|cause| {
        context.fail(&cause.into());
        1 << 8
    });

    let is_done =
        !has_descendants() && (broker.is_none() || seat.as_ref().is_none_or(Seat::close_if_last));
    let mut report = |lingers: bool| {
        let ending = Ending { status, lingers: lingers.into() };
        let _it_may_have_been_killed = line.write_all(ending.as_bytes());
        line.shutdown(Shutdown::Both).ok();
    };
    let Some(seat) = seat else {
        report(false);
        return Ok(ExitCode::SUCCESS);
    };
    let seat = Arc::new(seat);
    if !is_done {
        system::silence(&[libc::STDERR_FILENO]).ok();
        report(true);
        linger(broker.is_some().then(|| seat.clone()))?;
    }
    match broker {
        Some(broker) => broker.stop(),
        None => _ = Arc::into_inner(seat).map(Seat::leave),
    }
    if is_done {
        report(false);
    }
    process::exit(0)
}

/// Lets go of all that is the caller's, but for the log.
fn detach(inherited: Vec<OwnedFd>) -> io::Result<()> {
    drop(inherited);
    setsid()?;
    // Each client costs the broker a descriptor.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _fewer_may_do = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    std::env::set_current_dir("/")?;
    system::silence(&[libc::STDIN_FILENO, libc::STDOUT_FILENO])
}

/// Passes signals on until the program ends, and gives its status.
fn attend(program: Pid, line: &UnixStream) -> io::Result<i32> {
    let living = Arc::new(Mutex::new(Some(program)));
    let (target, mut line) = (living.clone(), line.try_clone()?);
    thread::Builder::new().spawn(move || {
        let mut delivery = Delivery::default();
        while line.read_exact(delivery.as_mut_bytes()).is_ok() {
            target.lock().iter().for_each(|&program| delivery.repeat_for(program));
        }
        // The one signal that the stand-in cannot pass on.
        target.lock().iter().for_each(|&program| system::kill(program, libc::SIGKILL));
    })?;
    loop {
        match wait(WaitOptions::empty()) {
            Ok(Some((child, status))) if child == program => {
                living.lock().take();
                return Ok(status.as_raw());
            }
            Ok(_) | Err(Errno::INTR) => {}
            Err(cause) => return Err(cause.into()),
        }
    }
}

fn has_descendants() -> bool {
    while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
    !matches!(wait(WaitOptions::NOHANG), Err(Errno::CHILD))
}

/// Waits for the last descendant and for the guests at our own broker, or else for SIGTERM.
fn linger(own_seat: Option<Arc<Seat>>) -> io::Result<()> {
    let (unused, end) = mpsc::channel();
    let terminated = unused.clone();
    thread::Builder::new().spawn(move || {
        while let Ok(_) | Err(Errno::INTR) = wait(WaitOptions::empty()) {}
        own_seat.map(|seat| seat.close());
        unused.send(())
    })?;
    thread::Builder::new().spawn(move || {
        system::next_of(libc::SIGTERM);
        terminated.send(())
    })?;
    end.recv().map_err(io::Error::other)
}
