//! Descriptors that a child of `fork` does not keep.
//!
//! `O_CLOEXEC` acts only at `exec`. Until then a child would keep its parent's ports and sockets
//! open, so the other crates wrap theirs in `Private`. `close_on_fork` does the closing.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use crate::{close_on_fork, without_fork};

/// Marks a descriptor that something else owns. Drop it before that is closed.
#[derive(Debug)]
pub struct PrivateRawFd(RawFd);

impl PrivateRawFd {
    /// Call it in the same [`without_fork`] that opens the descriptor.
    pub fn new(descriptor: BorrowedFd<'_>) -> Self {
        close_on_fork::insert(descriptor.as_raw_fd());
        Self(descriptor.as_raw_fd())
    }
}

impl Drop for PrivateRawFd {
    fn drop(&mut self) {
        close_on_fork::remove(self.0);
    }
}

/// Something with a descriptor that is closed in a child of `fork`. Its number stays taken there,
/// by a socket on which every call fails, so that nothing inherited can reach a newer file.
#[derive(Debug)]
pub struct Private<T>(ManuallyDrop<(PrivateRawFd, T)>);

impl<T: AsFd> Private<T> {
    /// Opens it, with no fork between that and the mark.
    pub fn open<E>(open: impl FnOnce() -> Result<T, E>) -> Result<Self, E> {
        without_fork(|| {
            open().map(|it| Self(ManuallyDrop::new((PrivateRawFd::new(it.as_fd()), it))))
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
