//! The system calls on processes and signals that `run` needs and that have no safe wrapper. All of
//! ibcmctl's unsafe code is here.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, mem, ptr};

use libc::{c_int, sigset_t};
use rustix::process::{Pid, getpgid, getpgrp, getpid, getsid};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Returns the child's PID in the parent, and `None` in the child. The process must have no other
/// thread.
pub fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: with one thread, the child finds no lock held.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        child => Ok(Pid::from_raw(child)),
    }
}

/// Whether the process ignores a signal.
pub fn is_ignored(signal: c_int) -> bool {
    // SAFETY: the structure is integers and pointers, and with no new action the call only fills it.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Takes ownership of the descriptors that the caller passed in, other than the standard three.
/// Call it only once.
pub fn inherited_descriptors() -> io::Result<Vec<OwnedFd>> {
    let names = fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name());
    let numbers = names.filter_map(|name| name.to_str()?.parse::<RawFd>().ok());
    // SAFETY: all that we open is closed on exec, so nothing in this process owns the others.
    let adopt = |number| unsafe {
        (libc::fcntl(number, libc::F_GETFD) == 0).then(|| OwnedFd::from_raw_fd(number))
    };
    Ok(numbers.filter(|&number| number > libc::STDERR_FILENO).filter_map(adopt).collect())
}

/// Points standard streams at `/dev/null`.
pub fn redirect_to_null(streams: &[RawFd]) -> io::Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    // SAFETY: each stays open.
    let replace = |&stream: &RawFd| unsafe { libc::dup2(null.as_raw_fd(), stream) } >= 0;
    if streams.iter().all(replace) { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// A set of one signal, or of all signals for `None`.
fn set_of(signal: Option<c_int>) -> sigset_t {
    // SAFETY: zeros are the empty set.
    unsafe {
        let mut set = mem::zeroed();
        match signal {
            Some(signal) => libc::sigaddset(&mut set, signal),
            None => libc::sigfillset(&mut set),
        };
        set
    }
}

/// Changes this thread's signal mask, and returns the previous one.
fn mask(how: c_int, set: &sigset_t) -> sigset_t {
    let mut before = *set;
    // SAFETY: both sets are valid.
    unsafe { libc::pthread_sigmask(how, set, &mut before) };
    before
}

static ON_BROKEN_PIPE: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);

/// Records how the caller left SIGPIPE. This must run before `main`, because Rust's runtime then
/// ignores the signal, and gives every child the default action.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn note_sigpipe() {
        // SAFETY: it sets no handler.
        let before = unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
        ON_BROKEN_PIPE.store(before, Ordering::Relaxed);
    }
    note_sigpipe
};

/// Gives the program SIGPIPE as the caller had left it; systemd ignores it for its services.
pub fn restore_sigpipe(command: &mut Command) {
    // SAFETY: the call may be made after a fork, and what survives an exec is no handler.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGPIPE, ON_BROKEN_PIPE.load(Ordering::Relaxed));
            Ok(())
        })
    };
}

/// The signal mask and the action for SIGCHLD, as the caller left them.
#[derive(Clone, Copy)]
pub struct SignalState {
    mask: sigset_t,
    on_child: libc::sighandler_t,
}

/// Blocks all signals for this thread, and for those that it starts.
pub fn block_signals() -> SignalState {
    // SAFETY: it sets no handler. Were the signal ignored, `wait` would give no status.
    let on_child = unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    SignalState { mask: mask(libc::SIG_BLOCK, &set_of(None)), on_child }
}

/// Gives the program the signal mask and SIGCHLD as the caller had left them.
pub fn restore_signals(command: &mut Command, signals: SignalState) {
    // SAFETY: both calls may be made after a fork, and what survives an exec is no handler.
    unsafe {
        command.pre_exec(move || {
            libc::signal(libc::SIGCHLD, signals.on_child);
            mask(libc::SIG_SETMASK, &signals.mask);
            Ok(())
        })
    };
}

/// A signal that the proxy got.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ReceivedSignal {
    pub signal: c_int,
    sender: libc::pid_t,
    /// The process group that a terminal sent it to, or 0.
    group: libc::pid_t,
}

impl ReceivedSignal {
    /// Sends the signal to the program, unless the terminal has sent it there too, or the program
    /// itself sent it.
    pub fn forward_to(&self, program: Pid) {
        let has_it = getpgid(Some(program)).is_ok_and(|group| group.as_raw_pid() == self.group);
        if !has_it && self.sender != program.as_raw_pid() {
            kill(program, self.signal);
        }
    }
}

fn next_in(set: &sigset_t) -> libc::siginfo_t {
    // SAFETY: zeros are a valid `siginfo_t`, which the call fills.
    unsafe {
        let mut info = mem::zeroed();
        while libc::sigwaitinfo(set, &mut info) < 0 {}
        info
    }
}

/// Waits for a signal that is blocked.
pub fn wait_for_signal(signal: c_int) {
    next_in(&set_of(Some(signal)));
}

/// Waits for any signal.
pub fn next_signal() -> ReceivedSignal {
    use libc::{SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTSTP, SIGTTIN, SIGTTOU, SIGWINCH};
    let info = next_in(&set_of(None));
    let is_for_group = info.si_code == libc::SI_KERNEL
        && match info.si_signo {
            SIGINT | SIGQUIT | SIGTSTP | SIGTTIN | SIGTTOU | SIGWINCH => true,
            // A terminal that hangs up tells only the session's leader.
            SIGHUP | SIGCONT => getsid(None) != Ok(getpid()),
            _ => false,
        };
    // SAFETY: `kill` fills that field.
    let sender = if info.si_code == libc::SI_USER { unsafe { info.si_pid() } } else { 0 };
    let group = if is_for_group { getpgrp().as_raw_pid() } else { 0 };
    ReceivedSignal { signal: info.si_signo, sender, group }
}

/// Sends a signal. Unlike rustix's `kill_process`, it accepts real-time signals.
pub fn kill(process: Pid, signal: c_int) {
    // SAFETY: it touches no memory.
    unsafe { libc::kill(process.as_raw_pid(), signal) };
}

/// Lets a blocked signal have its effect on this process, once.
pub fn raise_unblocked(signal: c_int) {
    // SAFETY: it touches no memory.
    unsafe { libc::raise(signal) };
    mask(libc::SIG_SETMASK, &mask(libc::SIG_UNBLOCK, &set_of(Some(signal))));
}

pub fn terminate_by_signal(signal: c_int) {
    // SAFETY: zeros are the default action.
    unsafe { libc::sigaction(signal, &mem::zeroed(), ptr::null_mut()) };
    raise_unblocked(signal);
}
