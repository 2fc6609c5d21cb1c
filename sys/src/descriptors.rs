//! Descriptors that a child of `fork` does not keep.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::without_fork;

/// A bit for each number below Linux's usual ceiling, `fs.nr_open`. Untouched pages cost nothing.
static MARKS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
/// How many of its words have ever had a bit, so that a child looks at no more.
static WORDS_USED: AtomicU64 = AtomicU64::new(0);

/// Marks a descriptor that something else owns. Drop it before that is closed.
#[derive(Debug)]
pub struct PrivateNumber(RawFd);

impl PrivateNumber {
    /// Call it in the same [`without_fork`] that opens the descriptor.
    pub fn new(descriptor: BorrowedFd<'_>) -> Self {
        let this = Self(descriptor.as_raw_fd());
        if let Some((word, bit)) = this.place() {
            WORDS_USED.fetch_max(this.0 as u64 / 64 + 1, Relaxed);
            word.fetch_or(bit, Relaxed);
        }
        this
    }

    fn place(&self) -> Option<(&'static AtomicU64, u64)> {
        Some((MARKS.get(self.0 as usize / 64)?, 1 << (self.0 % 64)))
    }
}

impl Drop for PrivateNumber {
    fn drop(&mut self) {
        self.place().map(|(word, bit)| word.fetch_and(!bit, Relaxed));
    }
}

/// Something with a descriptor that is closed in a child of `fork`. Its number stays taken there,
/// by a socket on which every call fails, so that nothing inherited can reach a newer file.
#[derive(Debug)]
pub struct Private<T>(ManuallyDrop<(PrivateNumber, T)>);

impl<T: AsFd> Private<T> {
    /// Opens it, with no fork between that and the mark.
    pub fn open<E>(open: impl FnOnce() -> Result<T, E>) -> Result<Self, E> {
        without_fork(|| {
            open().map(|it| Self(ManuallyDrop::new((PrivateNumber::new(it.as_fd()), it))))
        })
    }
}

impl<T> Drop for Private<T> {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        without_fork(|| unsafe { ManuallyDrop::drop(&mut self.0) });
    }
}

impl<T> Deref for Private<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.1
    }
}

impl<T> DerefMut for Private<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0.1
    }
}

impl<T: AsFd> AsFd for Private<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.1.as_fd()
    }
}

/// In the child, which has one thread and may make only system calls.
pub(crate) fn close_all() {
    let used = &MARKS[..WORDS_USED.load(Relaxed) as usize];
    // SAFETY: each marked number is a descriptor of ours, and stays an open one.
    unsafe {
        let errno = *libc::__errno_location();
        // One that blocks and one that does not.
        let mut stand_ins = [-1; 2];
        for (word, first) in used.iter().zip((0..).step_by(64)) {
            let bits = word.load(Relaxed);
            for number in (first..first + 64).filter(|number| bits >> (number % 64) & 1 == 1) {
                let blocking = libc::fcntl(number, libc::F_GETFL) & libc::O_NONBLOCK;
                let stand_in = &mut stand_ins[usize::from(blocking != 0)];
                if libc::dup3(*stand_in, number, libc::O_CLOEXEC) >= 0 {
                    continue;
                }
                // First, so that there is room for the socket even at the limit of descriptors.
                libc::close(number);
                let kind = libc::SOCK_STREAM | libc::SOCK_CLOEXEC | blocking;
                let socket = libc::socket(libc::AF_UNIX, kind, 0);
                // So that whoever polls it wakes and learns the rest.
                libc::shutdown(socket, libc::SHUT_RD);
                if socket != number {
                    libc::dup3(socket, number, libc::O_CLOEXEC);
                    libc::close(socket);
                }
                *stand_in = number;
            }
        }
        *libc::__errno_location() = errno;
    }
}
