//! A file in shared memory. Another process or the kernel may write to it at any time, so it is
//! reached only through atomics. The MAD tracer reads its BPF maps this way.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicU64, fence};

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

/// An atomic integer, for which any bits are a value.
pub trait Atomic: Sync + sealed::Sealed {}
impl Atomic for AtomicU8 {}
impl Atomic for AtomicU64 {}

mod sealed {
    pub trait Sealed {}
    impl Sealed for super::AtomicU8 {}
    impl Sealed for super::AtomicU64 {}
}

/// The start of a file, to read and write.
pub struct Mapping<T: Atomic> {
    /// The address, which never changes. It is atomic only because a plain pointer is not `Sync`.
    start: AtomicPtr<T>,
    count: usize,
}

impl<T: Atomic> Mapping<T> {
    /// Maps the first `count` values of a file. If the file shrinks, a use of them raises SIGBUS.
    pub fn new(file: impl AsFd, count: usize) -> io::Result<Self> {
        Self::at(file, 0, count, ProtFlags::READ | ProtFlags::WRITE)
    }

    fn at(file: impl AsFd, offset: usize, count: usize, access: ProtFlags) -> io::Result<Self> {
        let (anywhere, length) = (std::ptr::null_mut(), count * size_of::<T>());
        // SAFETY: the kernel picks the address, so no memory of ours is replaced.
        let start =
            unsafe { mmap(anywhere, length, access, MapFlags::SHARED, file, offset as u64)? };
        Ok(Self { start: AtomicPtr::new(start.cast()), count })
    }
}

/// Part of a file that only others may write.
pub struct ReadOnlyMapping(Mapping<AtomicU64>);

impl ReadOnlyMapping {
    /// Maps `count` words, from an offset in bytes that is a multiple of the page size.
    pub fn new(file: impl AsFd, offset: usize, count: usize) -> io::Result<Self> {
        Mapping::at(file, offset, count, ProtFlags::READ).map(Self)
    }

    /// Reads a word, with the ordering `Acquire`.
    pub fn load(&self, index: usize) -> u64 {
        // Only a relaxed load is sure not to write.
        let word = self.0[index].load(Relaxed);
        fence(Acquire);
        word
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
