//! Limits the rate of the warnings that a client can cause at will, so that it cannot fill the log.

use std::fmt::Arguments;
use std::time::{Duration, Instant};

const MAX_PER_PERIOD: u64 = 50;
const PERIOD: Duration = Duration::from_secs(10);

/// The warnings of one kind.
#[derive(Default)]
pub(super) struct LogLimiter {
    period_ends: Option<Instant>,
    count: u64,
}

impl LogLimiter {
    pub fn log(&mut self, warning: Arguments<'_>) {
        match self.count_at(Instant::now()) {
            ..MAX_PER_PERIOD => tracing::warn!("{warning}"),
            MAX_PER_PERIOD => {
                tracing::warn!("{warning}; no more of this kind is logged for up to {PERIOD:?}")
            }
            _ => {}
        }
    }

    /// Counts a warning, and returns how many there have been in the current period.
    fn count_at(&mut self, now: Instant) -> u64 {
        if self.period_ends.is_none_or(|end| end <= now) {
            (self.period_ends, self.count) = (Some(now + PERIOD), 0);
        }
        self.count += 1;
        self.count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_count_starts_anew_with_each_period() {
        let (mut limiter, start) = (LogLimiter::default(), Instant::now());
        let times = [start, start + PERIOD / 2, start + PERIOD, start + PERIOD];
        assert_eq!(times.map(|now| limiter.count_at(now)), [1, 2, 1, 2]);
    }
}
