//! The parent of the program that `run` starts, and the process in which a private broker runs.
//!
//! It is a subreaper, so it adopts every orphan and knows when the last descendant has ended. It
//! reports the program's status to the `proxy`, and keeps its lease for as long as descendants
//! live.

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

use super::lease::{Broker, Lease};
use super::program::Program;
use super::system::{self, ReceivedSignal};
use crate::{Context, Result};

/// The supervisor's first byte, and the proxy's answer once it catches signals. Then the proxy
/// sends each [`ReceivedSignal`], and the supervisor one [`ExitReport`].
pub const READY: [u8; 1] = [1];

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ExitReport {
    /// The program's status, as `wait` gives it.
    pub status: i32,
    /// Nonzero if the supervisor keeps running, and 0 if it is about to exit.
    pub lingers: i32,
}

/// Runs the program, and then waits for its descendants. The supervisor itself prints a failure
/// that comes before [`READY`].
pub fn run(
    context: &Context,
    mut program: Program,
    take_lease: impl FnOnce() -> Result<Option<(Lease, Option<Broker>)>>,
    mut stream: UnixStream,
    inherited: Vec<OwnedFd>,
) -> Result<ExitCode> {
    let signals = system::block_signals();
    set_child_subreaper(Some(getpid())).map_err(io::Error::from)?;
    let (lease, broker) = take_lease()?.unzip();
    let broker = broker.flatten();
    if let Some(lease) = &lease {
        program.use_broker(&lease.socket());
    }
    if broker.is_some() {
        program.leave_settings_to_broker();
    }

    let is_wanted = stream.write_all(&READY).and_then(|()| stream.read_exact(&mut [0])).is_ok();
    let started = if is_wanted { program.start(signals) } else { Err(1) };
    let status = started.map_or_else(
        |code| Ok(i32::from(code) << 8),
        |program| detach(inherited).and_then(|()| supervise(program, &stream)),
    );
    let status = status.unwrap_or_else(|cause| {
        context.fail(&cause.into());
        1 << 8
    });

    let is_done =
        !has_descendants() && (broker.is_none() || lease.as_ref().is_none_or(Lease::close_if_last));
    let mut report = |lingers: bool| {
        let exit = ExitReport { status, lingers: lingers.into() };
        // The proxy may have been killed.
        let _ = stream.write_all(exit.as_bytes());
        let _ = stream.shutdown(Shutdown::Both);
    };
    let Some(lease) = lease else {
        report(false);
        return Ok(ExitCode::SUCCESS);
    };
    let lease = Arc::new(lease);
    if !is_done {
        let _ = system::redirect_to_null(&[libc::STDERR_FILENO]);
        report(true);
        linger(broker.is_some().then(|| lease.clone()))?;
    }
    match broker {
        Some(broker) => broker.stop(),
        None => {
            if let Some(lease) = Arc::into_inner(lease) {
                let _ = lease.release();
            }
        }
    }
    if is_done {
        report(false);
    }
    process::exit(0)
}

/// Lets go of the caller's session, working folder and descriptors, except standard error.
fn detach(inherited: Vec<OwnedFd>) -> io::Result<()> {
    drop(inherited);
    setsid()?;
    // Each client costs the broker a descriptor.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    std::env::set_current_dir("/")?;
    system::redirect_to_null(&[libc::STDIN_FILENO, libc::STDOUT_FILENO])
}

/// Passes signals on until the program ends, and gives its status.
fn supervise(program: Pid, stream: &UnixStream) -> io::Result<i32> {
    let living = Arc::new(Mutex::new(Some(program)));
    let (target, mut stream) = (living.clone(), stream.try_clone()?);
    thread::Builder::new().spawn(move || {
        let mut received = ReceivedSignal::default();
        while stream.read_exact(received.as_mut_bytes()).is_ok() {
            if let Some(program) = *target.lock() {
                received.forward_to(program);
            }
        }
        // The proxy is gone. SIGKILL is the one signal that it cannot pass on.
        if let Some(program) = *target.lock() {
            system::kill(program, libc::SIGKILL);
        }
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

/// Waits for the last descendant and for the other users of our own broker, or else for SIGTERM.
fn linger(own_lease: Option<Arc<Lease>>) -> io::Result<()> {
    let (unused, end) = mpsc::channel();
    let terminated = unused.clone();
    thread::Builder::new().spawn(move || {
        while let Ok(_) | Err(Errno::INTR) = wait(WaitOptions::empty()) {}
        if let Some(lease) = own_lease {
            let _ = lease.close();
        }
        unused.send(())
    })?;
    thread::Builder::new().spawn(move || {
        system::wait_for_signal(libc::SIGTERM);
        terminated.send(())
    })?;
    end.recv().map_err(io::Error::other)
}
