//! The registered memory that a stream has only while it is busy. `Flow` has one `Extra` for each
//! direction. It asks for the memory when its few buffers run short, and releases it when idle.

use std::sync::Arc;

use ibcm_datapath::{Bell, Domain, Pool};
use ibcm_sys::{Mutex, workers};

use super::sizes::{CHUNK, WINDOW};

/// What a message counts as at least, so that 2,048 small ones are as busy as a window of chunks.
const LEAST_TRAFFIC: usize = 256;

/// More chunks for one direction. Registering is slow, so a worker does it.
pub(super) struct Extra {
    state: State,
    count: usize,
    /// The bytes that have moved since the last look for idleness.
    traffic: usize,
}

enum State {
    Absent,
    Coming(Arc<Mutex<Option<ibcm_datapath::Result<Pool>>>>),
    Ready(Pool),
    /// The stream goes on without it, more slowly, and asks again later.
    Refused,
}

impl Extra {
    pub fn new(count: u32) -> Self {
        Self { state: State::Absent, count: count as usize, traffic: 0 }
    }

    pub fn pool(&self) -> Option<&Pool> {
        if let State::Ready(pool) = &self.state { Some(pool) } else { None }
    }

    pub fn is_absent(&self) -> bool {
        matches!(self.state, State::Absent)
    }

    pub fn is_refused(&self) -> bool {
        matches!(self.state, State::Refused)
    }

    pub fn count(&mut self, message_length: usize) {
        self.traffic = self.traffic.saturating_add(message_length.max(LEAST_TRAFFIC));
    }

    /// Whether the memory is there, and less than a window of chunks has moved since the last call.
    pub fn take_idleness(&mut self) -> bool {
        self.collect();
        std::mem::take(&mut self.traffic) < WINDOW as usize * CHUNK && self.pool().is_some()
    }

    /// Has a worker register the memory, unless that has been asked. `bell` is rung when it is
    /// done.
    pub fn ask(&mut self, domain: &Domain, bell: &Bell) {
        if self.is_absent() {
            let (made, count) = (Arc::new(Mutex::new(None)), self.count);
            self.state = State::Coming(made.clone());
            let (domain, bell) = (domain.clone(), bell.clone());
            workers::submit(move || {
                *made.lock() = Some(domain.pool(count, CHUNK).map(Pool::dropped_on_worker));
                bell.ring();
            });
        }
    }

    /// Takes what the worker has made, if it has finished.
    pub fn collect(&mut self) {
        let State::Coming(made) = &self.state else { return };
        let Some(made) = made.lock().take() else { return };
        self.state = match made {
            // Only what is written or received is ever read.
            Ok(pool) => State::Ready(pool.without_clearing()),
            Err(error) => {
                tracing::debug!("a stream cannot grow: {error}");
                State::Refused
            }
        };
    }

    /// Lets go of it. The memory is freed once its last buffer is back.
    pub fn release(&mut self) {
        self.state = State::Absent;
    }
}
