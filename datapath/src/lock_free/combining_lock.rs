//! A combining lock: any thread may work on its value, and none ever waits for another.

use super::sync::UnsafeCell;
use super::sync::atomic::AtomicUsize;
use super::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

/// Whoever finds it free does the work, also that of those who come meanwhile.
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

    /// Runs `work`, or has the holder run its own once more, seeing all that we did before.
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
