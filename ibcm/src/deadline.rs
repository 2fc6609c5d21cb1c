//! When a wait ends. A public call turns its timeout into a `Deadline` once, so that all of its
//! steps share that time. A timeout too long for the clock means no deadline.

use std::time::{Duration, Instant};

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
        self.0.is_some_and(|end| end <= Instant::now())
    }

    pub fn or_sooner(self, other: Self) -> Self {
        Self(self.0.into_iter().chain(other.0).min())
    }
}
