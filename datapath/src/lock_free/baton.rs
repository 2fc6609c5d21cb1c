//! A value that any thread may work on, with none ever waiting for another.

use super::sync::UnsafeCell;
use super::sync::atomic::AtomicUsize;
use super::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

/// Whoever finds it free does the work, also that of those who come meanwhile.
pub(crate) struct Baton<V> {
    /// Those that the holder has yet to account for; 0 while it is free.
    demands: AtomicUsize,
    value: UnsafeCell<V>,
}

// SAFETY: only the thread that raised `demands` from 0 touches the value, until it is 0 again.
unsafe impl<V: Send> Sync for Baton<V> {}

impl<V> Baton<V> {
    pub fn new(value: V) -> Self {
        Self { demands: AtomicUsize::new(0), value: UnsafeCell::new(value) }
    }

    /// Runs `work`, or has the holder run its own once more, seeing all that we did before.
    pub fn demand(&self, work: impl FnMut(&mut V)) {
        if self.demands.fetch_add(1, AcqRel) == 0 {
            self.hold(work);
        }
    }

    /// Runs `work` unless the baton is held.
    pub fn offer(&self, work: impl FnMut(&mut V)) {
        if self.demands.compare_exchange(0, 1, Acquire, Relaxed).is_ok() {
            self.hold(work);
        }
    }

    fn hold(&self, mut work: impl FnMut(&mut V)) {
        let mut seen = 1;
        while seen != 0 {
            // SAFETY: we hold the baton.
            self.value.with_mut(|value| work(unsafe { &mut *value }));
            seen = self.demands.fetch_sub(seen, AcqRel) - seen;
        }
    }
}
