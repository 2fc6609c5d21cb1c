//! Time as a plain number, which is several times cheaper to add and compare than an `Instant`.

use std::time::{Duration, Instant};

/// A length of time, or a moment as the time since a [`Clock`]'s start.
pub type Nanos = u64;

/// In [`Nanos`].
pub const MILLISECOND: Nanos = 1_000_000;
/// In [`Nanos`].
pub const SECOND: Nanos = 1000 * MILLISECOND;

/// So that a caller's time may be a little earlier than the first that we were given.
const HEAD_START: Duration = Duration::from_secs(365 * 24 * 3600);

/// A length of time as a number.
#[inline]
pub fn nanos(duration: Duration) -> Nanos {
    duration.as_nanos() as Nanos
}

/// The earlier of two deadlines, where `None` is never.
#[inline]
pub fn earlier<T: Ord>(one: Option<T>, other: Option<T>) -> Option<T> {
    match (one, other) {
        (Some(one), Some(other)) => Some(one.min(other)),
        (one, other) => one.or(other),
    }
}

/// Converts the caller's times.
#[derive(Clone, Copy, Default)]
pub struct Clock {
    start: Option<Instant>,
    latest: Option<(Instant, Nanos)>,
}

impl Clock {
    /// A moment as a number.
    #[inline]
    pub fn read(&mut self, now: Instant) -> Nanos {
        match self.latest {
            Some((latest, reading)) if latest == now => reading,
            _ => self.convert(now),
        }
    }

    fn convert(&mut self, now: Instant) -> Nanos {
        let start = *self.start.get_or_insert_with(|| now.checked_sub(HEAD_START).unwrap_or(now));
        self.latest.insert((now, nanos(now - start))).1
    }

    /// The moment of an earlier or a later reading.
    pub fn instant(&self, reading: Nanos) -> Instant {
        self.start.expect("a reading has been taken") + Duration::from_nanos(reading)
    }
}
