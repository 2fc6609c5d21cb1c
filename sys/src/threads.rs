//! Threads that leave the signals to the program's own.

use std::mem::MaybeUninit;
use std::thread::{self, JoinHandle};
use std::{io, ptr};

/// Those that a thread causes itself. Blocked, they would skip the program's handlers.
const FAULTS: [libc::c_int; 4] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE];

/// Starts a thread that takes no signal, from its first instruction on.
pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        FAULTS.into_iter().for_each(|fault| _ = libc::sigdelset(all.as_mut_ptr(), fault));
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), before.as_mut_ptr());
        let thread = thread::Builder::new().name(name.into()).spawn(crate::crew::enlist(work));
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        thread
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
    fn a_new_thread_blocks_signals_and_its_maker_is_as_before() {
        let look = || [libc::SIGUSR1, libc::SIGALRM, libc::SIGSEGV].map(blocks);
        let before = look();
        assert_eq!(super::spawn("deaf", look).unwrap().join().unwrap(), [true, true, false]);
        assert_eq!(look(), before);
    }
}
