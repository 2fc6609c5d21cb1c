//! A combining lock: any thread may work on its value, and none ever waits for another.
//!
//! Posters share a queue pair through one. A completion queue's owner shares its device queue with
//! the keepalive thread through another.

use super::sync::UnsafeCell;
use super::sync::atomic::AtomicUsize;
use super::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

/// The thread that finds the lock free does its own work, and repeats it for the threads that
/// arrive meanwhile.
pub(crate) struct CombiningLock<V> {
    /// The calls that the holder has yet to account for; 0 while it is free.
    pending: AtomicUsize,
    value: UnsafeCell<V>,
}

// SAFETY: only the thread that raised `pending` from 0 touches the value, until it is 0 again.
unsafe impl<V: Send> Sync for CombiningLock<V> {}

impl<V> CombiningLock<V> {
    pub fn new(value: V) -> Self {
        Self { pending: AtomicUsize::new(0), value: UnsafeCell::new(value) }
    }

    /// Runs `work` if the lock is free. If it is held, the holder runs its own closure once more,
    /// and then sees everything that this thread did before the call.
    pub fn run_or_delegate(&self, work: impl FnMut(&mut V)) {
        if self.pending.fetch_add(1, AcqRel) == 0 {
            self.hold(work);
        }
    }

    /// Runs `work` unless the lock is held.
    pub fn try_run(&self, work: impl FnMut(&mut V)) {
        if self.pending.compare_exchange(0, 1, Acquire, Relaxed).is_ok() {
            self.hold(work);
        }
    }

    fn hold(&self, mut work: impl FnMut(&mut V)) {
        let mut seen = 1;
        while seen != 0 {
            // SAFETY: we hold the lock.
            self.value.with_mut(|value| work(unsafe { &mut *value }));
            seen = self.pending.fetch_sub(seen, AcqRel) - seen;
        }
    }
}
