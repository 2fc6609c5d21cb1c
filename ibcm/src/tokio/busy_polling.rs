//! When a task polls its completion queue again, in place of sleeping on it.
//!
//! On a soft device a poll does the device's work, whereas a sleeper is two wake-ups away from each
//! packet: the device's thread, and then its own. A real device is always slept on.

use std::pin::pin;
use std::task::Context;
use std::time::{Duration, Instant};

use ibcm_datapath::Bell;

/// Completions count as a run while no pause between them is longer than the run so far,
/// or than these bounds.
const PAUSE_BOUNDS: (Duration, Duration) = (Duration::from_micros(200), Duration::from_millis(1));
/// Polling starts only after this many completions, so that one request and its reply cause none.
const MIN_RUN: u32 = 8;

#[derive(Debug)]
pub(super) struct BusyPolling {
    is_soft: bool,
    run: u32,
    run_start: Instant,
    last_completion: Instant,
}

/// Has the task polled again once all else has had its turn. A task that woke itself would run 61
/// times for each poll of the runtime's sockets, and of the future in its `block_on`.
pub(super) fn poll_again(context: &mut Context<'_>) {
    _ = pin!(tokio::task::yield_now()).poll(context);
}

impl BusyPolling {
    pub fn new(bell: &Bell) -> Self {
        let (is_soft, now) = (bell.device().as_raw().is_none(), Instant::now());
        Self { is_soft, run: 0, run_start: now, last_completion: now }
    }

    /// Whether to poll again soon, given whether anything has completed since the last call.
    pub fn goes_on(&mut self, has_completed: bool) -> bool {
        self.is_soft && self.goes_on_at(Instant::now(), has_completed)
    }

    fn goes_on_at(&mut self, now: Instant, has_completed: bool) -> bool {
        let pause = self.last_completion - self.run_start;
        // Time that other tasks took between two polls was not spent waiting.
        let was_busy = self.run >= MIN_RUN && has_completed;
        if !was_busy && now > self.last_completion + pause.clamp(PAUSE_BOUNDS.0, PAUSE_BOUNDS.1) {
            self.run = 0;
        }
        if has_completed {
            self.run_start = if self.run == 0 { now } else { self.run_start };
            (self.run, self.last_completion) = (self.run.saturating_add(1), now);
        }
        self.run >= MIN_RUN
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_dense_run_is_polled_and_only_for_a_bounded_pause() {
        let start = Instant::now();
        let at = |micros: u64| start + Duration::from_micros(micros);
        for (gap, count, polls_for) in
            [(300, 1000, None), (50, 7, None), (50, 8, Some(350)), (50, 1000, Some(1000))]
        {
            let mut it =
                BusyPolling { is_soft: true, run: 0, run_start: start, last_completion: start };
            let polled: Vec<_> =
                (0..count).map(|index| it.goes_on_at(at(index * gap), true)).collect();
            assert_eq!(polled.contains(&true), polls_for.is_some());
            if let Some(pause) = polls_for {
                let last = (count - 1) * gap;
                assert!(it.goes_on_at(at(last + pause), false));
                assert!(!it.goes_on_at(at(last + pause + 1), false));
            }
        }
    }
}
