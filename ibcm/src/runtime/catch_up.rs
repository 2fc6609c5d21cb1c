//! Serving a blocking connection's queues while no call does, so that its peer never waits for one.
//!
//! Between calls a timer does it, as a wake-up for each completion would slow the next call. Once
//! the calls have paused, the background thread watches the completion channel.

use std::time::Instant;

use ibcm_cm_core::id::IdKey;
use ibcm_sys::{MILLISECOND, Nanos};
use rustix::event::epoll::EventFlags;

use super::conn_state::{ConnState, NextTurn};
use super::state::{Action, Core, Due};
use super::step::Runtime;

/// The poller's token for a completion channel is this, plus the slot of its connection's ID.
pub(super) const FIRST_CHANNEL: u64 = 1 << 33;
const PERIOD: Nanos = 10 * MILLISECOND;
/// The delay before a connection's first turn. Many are closed by then, and so cost no wake-up.
pub(super) const FIRST_PERIOD: Nanos = 100 * MILLISECOND;

impl Runtime {
    /// Has a connection's queues served shortly.
    pub fn catch_up_soon(&self, key: IdKey) {
        self.quick_step(|core, now| core.schedule_catch_up(now, key, PERIOD));
    }

    pub(super) fn catch_up_on_channel(&self, token: u64) {
        self.report(|core| {
            if let Some(key) = core.ids.in_slot((token - FIRST_CHANNEL) as u32) {
                core.start_catch_up(key);
            }
        });
    }

    pub(super) fn catch_up(&self, state: &ConnState) {
        let Some((queues, &key)) = state.background().zip(state.key.get()) else { return };
        match queues.catch_up(state) {
            Ok(NextTurn::AtCompletion(deadline)) if self.watch_channel(key, state) => {
                if let Some(at) = deadline.0 {
                    self.quick_step(|core, _| core.catch_up_by(key, at));
                }
            }
            Ok(NextTurn::AtCompletion(_) | NextTurn::Soon) => self.catch_up_soon(key),
            Ok(NextTurn::AfterCall) => {}
            Err(cause) => self.fail_connection(key, cause),
        }
    }

    /// Asks for one event, and returns whether it will come.
    fn watch_channel(&self, key: IdKey, state: &ConnState) -> bool {
        let Some((poller, bell)) = self.host.poller().zip(state.bell.as_ref()) else { return true };
        let token = FIRST_CHANNEL + u64::from(self.lock().ids.slot_of(key));
        let (channel, once) = (bell.channel(), EventFlags::IN | EventFlags::ONESHOT);
        poller.rewatch(channel, token, once).or_else(|_| poller.watch(channel, token, once)).is_ok()
    }
}

impl Core {
    /// Sets the timer for a connection's next turn, at a multiple of the period so that connections
    /// share a wake-up.
    pub(super) fn schedule_catch_up(&mut self, now: Instant, key: IdKey, period: Nanos) {
        let at = self.ids.clock().read(now) + period;
        self.set_timer(Due::CatchUp(key), Some(at.next_multiple_of(period)));
    }

    /// Sets the timer for a turn after `at`, unless a call that has returned meanwhile has set it.
    fn catch_up_by(&mut self, key: IdKey, at: Instant) {
        if self.entry(key).is_ok_and(|entry| entry.catch_up_timer.is_none()) {
            self.schedule_catch_up(at, key, PERIOD);
        }
    }

    pub(super) fn start_catch_up(&mut self, key: IdKey) {
        let state = self.ids.data(key).ok().and_then(|entry| entry.state.clone());
        self.actions.extend(state.map(Action::CatchUp));
    }
}
