//! The set of descriptors that a child of `fork` closes, and the closing itself.
//!
//! `descriptors` adds to the set, and the handler in `fork` calls `close_all` in the child. The set
//! is a bitmap of atomics, as that handler can take no lock.

use std::os::fd::RawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// A bit for each number below Linux's usual ceiling, `fs.nr_open`. Untouched pages cost nothing.
static MARKS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
/// How many of its words have ever had a bit, so that a child looks at no more.
static WORDS_USED: AtomicU64 = AtomicU64::new(0);

fn word_and_bit(number: RawFd) -> Option<(&'static AtomicU64, u64)> {
    Some((MARKS.get(number as usize / 64)?, 1 << (number % 64)))
}

pub(crate) fn insert(number: RawFd) {
    if let Some((word, bit)) = word_and_bit(number) {
        WORDS_USED.fetch_max(number as u64 / 64 + 1, Relaxed);
        word.fetch_or(bit, Relaxed);
    }
}

pub(crate) fn remove(number: RawFd) {
    if let Some((word, bit)) = word_and_bit(number) {
        word.fetch_and(!bit, Relaxed);
    }
}

/// Replaces each marked descriptor with an unconnected socket. It runs in the child, which has one
/// thread and may make only system calls.
pub(crate) fn close_all() {
    let used = &MARKS[..WORDS_USED.load(Relaxed) as usize];
    // SAFETY: each marked number is a descriptor of ours, and stays an open one.
    unsafe {
        let errno = *libc::__errno_location();
        // The sockets to duplicate: one that blocks, and one that does not.
        let mut placeholders = [-1; 2];
        for (word, first) in used.iter().zip((0..).step_by(64)) {
            let bits = word.load(Relaxed);
            for number in (first..first + 64).filter(|number| bits >> (number % 64) & 1 == 1) {
                let blocking = libc::fcntl(number, libc::F_GETFL) & libc::O_NONBLOCK;
                let placeholder = &mut placeholders[usize::from(blocking != 0)];
                if libc::dup3(*placeholder, number, libc::O_CLOEXEC) >= 0 {
                    continue;
                }
                // Closing comes first, so that the socket fits even at the limit of descriptors.
                libc::close(number);
                let kind = libc::SOCK_STREAM | libc::SOCK_CLOEXEC | blocking;
                let socket = libc::socket(libc::AF_UNIX, kind, 0);
                // The socket becomes readable, so that a poll on it returns and the next call
                // reports the error.
                libc::shutdown(socket, libc::SHUT_RD);
                if socket != number {
                    libc::dup3(socket, number, libc::O_CLOEXEC);
                    libc::close(socket);
                }
                *placeholder = number;
            }
        }
        *libc::__errno_location() = errno;
    }
}
