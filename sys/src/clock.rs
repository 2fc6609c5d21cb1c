//! Time as a plain number, which is several times cheaper to add and compare than an `Instant`.
//!
//! A state machine takes an `Instant` from its caller, converts it with its `Clock`, and keeps its
//! deadlines as `Nanos`.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

/// A length of time, or a moment as the time since a [`Clock`]'s start.
pub type Nanos = u64;

/// In [`Nanos`].
pub const MILLISECOND: Nanos = 1_000_000;
/// In [`Nanos`].
pub const SECOND: Nanos = 1000 * MILLISECOND;

/// The monotonic clock, in a form that other processes and the kernel share.
pub fn uptime() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}

/// How long before its first reading a clock starts, so that an earlier time can still be read.
const START_MARGIN: Duration = Duration::from_secs(365 * 24 * 3600);

/// A length of time as a number. Past 292 years it stays the same, so that two can be added.
#[inline]
pub fn nanos(duration: Duration) -> Nanos {
    duration.as_nanos().min(i64::MAX as u128) as Nanos
}

/// The earlier of two deadlines, where `None` is never.
#[inline]
pub fn earlier<T: Ord>(one: Option<T>, other: Option<T>) -> Option<T> {
    match (one, other) {
        (Some(one), Some(other)) => Some(one.min(other)),
        (one, other) => one.or(other),
    }
}

/// Converts between an `Instant` and [`Nanos`]. It never reads the system's clock.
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
        let start = *self.start.get_or_insert_with(|| now.checked_sub(START_MARGIN).unwrap_or(now));
        self.latest.insert((now, nanos(now - start))).1
    }

    /// The moment of an earlier or a later reading.
    pub fn instant(&self, reading: Nanos) -> Instant {
        self.start.expect("a reading has been taken") + Duration::from_nanos(reading)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_moment_in_the_far_future_reads_as_later_than_now() {
        let (mut clock, now) = (Clock::default(), Instant::now());
        let reading = clock.read(now);
        for far in [Duration::from_nanos, Duration::from_micros, Duration::from_millis] {
            assert!(clock.read(now + far(u64::MAX)) > reading + 100 * nanos(START_MARGIN));
        }
    }
}
