//! A file in shared memory, which is only ever reached through atomics.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicU64, Ordering::Relaxed};

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

/// An atomic integer, for which any bits are a value.
pub(crate) trait Atomic: Sync {}
impl Atomic for AtomicU8 {}
impl Atomic for AtomicU64 {}

pub(crate) struct Mapping<T: Atomic> {
    /// It never changes. A plain pointer could not be shared between threads.
    start: AtomicPtr<T>,
    count: usize,
}

impl<T: Atomic> Mapping<T> {
    /// Maps the first `count` values of a file. If the file shrinks, a use of them raises SIGBUS.
    pub fn new(file: impl AsFd, count: usize) -> io::Result<Self> {
        let (access, length) = (ProtFlags::READ | ProtFlags::WRITE, count * size_of::<T>());
        // SAFETY: the kernel picks the address, so no memory of ours is replaced.
        let start =
            unsafe { mmap(std::ptr::null_mut(), length, access, MapFlags::SHARED, file, 0)? };
        Ok(Self { start: AtomicPtr::new(start.cast()), count })
    }
}

impl<T: Atomic> std::ops::Deref for Mapping<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the pages are aligned and mapped until the drop, and others may write to atomics.
        unsafe { std::slice::from_raw_parts(self.start.load(Relaxed), self.count) }
    }
}

impl<T: Atomic> Drop for Mapping<T> {
    fn drop(&mut self) {
        // SAFETY: `new` has mapped this range, and nothing borrows it any more.
        let _ = unsafe { munmap(self.start.get_mut().cast(), self.count * size_of::<T>()) };
    }
}
