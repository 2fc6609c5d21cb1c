//! When a wait ends.

use std::time::{Duration, Instant};

use ibcm_sys::{Condvar, MutexGuard};

/// A moment on the monotonic clock, or never.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Deadline(pub Option<Instant>);

impl Deadline {
    pub const NEVER: Self = Self(None);

    pub fn after(timeout: Duration) -> Self {
        Self(Instant::now().checked_add(timeout))
    }

    pub fn left(self) -> Duration {
        self.0.map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()))
    }

    pub fn has_passed(self) -> bool {
        self.left().is_zero()
    }

    pub fn or_sooner(self, other: Self) -> Self {
        Self(self.0.into_iter().chain(other.0).min())
    }

    /// Sleeps until `changed` is notified, at the longest until this deadline.
    pub fn wait<T>(self, changed: &Condvar, guard: &mut MutexGuard<'_, T>) {
        changed.wait(guard, self.0);
    }
}
