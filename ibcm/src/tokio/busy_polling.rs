//! When a task polls its completion queue again, in place of sleeping on it.
//!
//! On a soft device a poll does the device's work, whereas a sleeper is two wake-ups away from each
//! packet: the device's thread, and then its own. A real device is always slept on.

use std::pin::pin;
use std::task::Context;
use std::time::{Duration, Instant};

use ibcm_datapath::Bell;

/// Completions with no longer pauses than this between them count as a run.
const MAX_PAUSE: Duration = Duration::from_micros(200);
/// So that one request and its reply cost no polling.
const MIN_RUN: u32 = 8;

#[derive(Debug)]
pub(super) struct BusyPolling {
    is_soft: bool,
    run: u32,
    last_completion: Instant,
}

/// Has the task polled again once all else has had its turn. A task that woke itself would run 61
/// times for each poll of the runtime's sockets, and of the future in its `block_on`.
pub(super) fn poll_again(context: &mut Context<'_>) {
    _ = pin!(tokio::task::yield_now()).poll(context);
}

impl BusyPolling {
    pub fn new(bell: &Bell) -> Self {
        Self { is_soft: bell.device().as_raw().is_none(), run: 0, last_completion: Instant::now() }
    }

    /// Whether to poll again soon, given whether anything has completed since the last call.
    pub fn goes_on(&mut self, has_completed: bool) -> bool {
        if !self.is_soft {
            return false;
        }
        let now = Instant::now();
        if now > self.last_completion + MAX_PAUSE {
            self.run = 0;
        }
        if has_completed {
            (self.run, self.last_completion) = (self.run.saturating_add(1), now);
        }
        self.run >= MIN_RUN
    }
}
