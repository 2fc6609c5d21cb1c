//! Starts threads that block signals, so that a signal always goes to one of the program's own.
//!
//! The module also counts our threads, to tell when only they are left, and lets a blocking call
//! find out whether a signal should end it with EINTR.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};
use std::{io, ptr};

use rustix::fs::{self, Mode, OFlags};

use crate::descriptors::Private;
use crate::fork::PerProcess;

/// The signals that a thread causes itself. Blocking them would bypass the program's handlers.
const FAULTS: [libc::c_int; 4] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE];

/// Holds back this thread's signals, until it is dropped.
pub struct BlockedSignals(libc::sigset_t);

impl BlockedSignals {
    /// Blocks all but those that a thread causes itself.
    #[expect(clippy::new_without_default, reason = "it changes the thread")]
    pub fn new() -> Self {
        let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::zeroed());
        // SAFETY: each set is filled before it is read.
        unsafe {
            libc::sigfillset(all.as_mut_ptr());
            FAULTS.into_iter().for_each(|fault| _ = libc::sigdelset(all.as_mut_ptr(), fault));
            libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), before.as_mut_ptr());
            Self(before.assume_init())
        }
    }

    /// Whether a signal has come that would have ended a `read` with EINTR: one with a handler, and
    /// without `SA_RESTART`.
    pub fn would_interrupt(&self) -> bool {
        // SAFETY: zeros are a valid set and a valid action, and each call writes only those.
        unsafe {
            let (mut pending, mut action): (_, libc::sigaction) = std::mem::zeroed();
            libc::sigpending(&mut pending);
            (1..=libc::SIGRTMAX()).any(|signal| {
                libc::sigismember(&pending, signal) == 1
                    && libc::sigismember(&self.0, signal) == 0
                    && libc::sigaction(signal, ptr::null(), &mut action) == 0
                    && ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction)
                    && action.sa_flags & libc::SA_RESTART == 0
            })
        }
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        // SAFETY: it reads one set.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, ptr::null_mut()) };
    }
}

/// Starts a thread that takes no signal, from its first instruction on.
pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let _blocked = BlockedSignals::new();
    let work = crate::thread_group::in_current_group(work);
    thread::Builder::new().name(name.into()).spawn(move || {
        own_threads().fetch_add(1, SeqCst);
        let outcome = catch_unwind(AssertUnwindSafe(work));
        own_threads().fetch_sub(1, SeqCst);
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    })
}

/// How many threads from [`spawn`] are running.
fn own_threads() -> &'static AtomicUsize {
    static COUNT: PerProcess<AtomicUsize> = PerProcess::new();
    COUNT.get_or_init(AtomicUsize::default)
}

/// Whether the main thread has ended, and all that are left are from [`spawn`]. Without procfs
/// there is no telling.
pub fn has_only_our_threads() -> Option<bool> {
    let before = own_threads().load(SeqCst);
    let status = match std::fs::read("/proc/self/status") {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return None,
        read => String::from_utf8_lossy(&read.unwrap_or_default()).into_owned(),
    };
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    // The main thread is counted until the process ends.
    let expected = (before.min(own_threads().load(SeqCst)) + 1).to_string();
    Some(
        field("State:").is_some_and(|it| it.starts_with('Z'))
            && field("Threads:") == Some(&expected),
    )
}

/// The threads of this process, as procfs lists them.
pub struct ThreadList(Option<Private<OwnedFd>>);

impl ThreadList {
    /// Without procfs, it assumes that the program has several threads.
    pub fn open() -> Self {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        Self(Private::open(|| fs::open("/proc/self/task", flags, Mode::empty())).ok())
    }

    /// Whether blocking this thread's signals could send one to another thread. Linux gives a
    /// signal for the process to the main thread if that takes it, and programs rely on this.
    pub fn would_divert_signals(&self) -> bool {
        let own = own_threads().load(SeqCst);
        // The folder has a link for each thread, and two more.
        let all = self.0.as_ref().and_then(|folder| fs::fstat(folder).ok()).map(|it| it.st_nlink);
        all.is_none_or(|all| all as usize != own + 3)
            && rustix::thread::gettid() == rustix::process::getpid()
    }
}

#[cfg(test)]
mod tests {
    fn blocks(signal: libc::c_int) -> bool {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:")).unwrap();
        u64::from_str_radix(mask.trim(), 16).unwrap() >> (signal - 1) & 1 == 1
    }

    #[test]
    fn only_a_signal_whose_handler_does_not_restart_calls_would_interrupt() {
        extern "C" fn handler(_: libc::c_int) {}
        let signal = libc::SIGRTMIN() + 3;
        let handled = handler as extern "C" fn(_) as usize;
        for (handler, flags, expected) in
            [(handled, 0, true), (handled, libc::SA_RESTART, false), (libc::SIG_IGN, 0, false)]
        {
            let blocked = super::BlockedSignals::new();
            assert!(!blocked.would_interrupt());
            // SAFETY: the handler does nothing, and no other test uses that signal.
            unsafe {
                let action = libc::sigaction {
                    sa_sigaction: handler,
                    sa_flags: flags,
                    ..std::mem::zeroed()
                };
                libc::sigaction(signal, &action, std::ptr::null_mut());
                libc::raise(signal);
            }
            assert_eq!(blocked.would_interrupt(), expected);
        }
    }

    #[test]
    fn a_new_thread_blocks_signals_and_its_maker_is_as_before() {
        let look = || [libc::SIGUSR1, libc::SIGALRM, libc::SIGSEGV].map(blocks);
        let before = look();
        assert_eq!(super::spawn("deaf", look).unwrap().join().unwrap(), [true, true, false]);
        assert_eq!(look(), before);
    }
}
