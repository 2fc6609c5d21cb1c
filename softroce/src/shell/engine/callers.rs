//! The engine's work as callers do it, while they poll or sleep. That saves waking the thread.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ibcm_datapath::backend::{Handle, poll_readable};
use rustix::event::PollFlags;
use rustix::io::Errno;

use super::{Engine, State, Thread};
use crate::shell::mailbox::Mailbox;

/// A sleeper keeps the socket open, and a device that has moved must give its address up.
const LONGEST_WATCH: Duration = Duration::from_millis(10);
/// Polls in a row that find the engine busy, before the poller yields.
const SPINS: usize = 64;

/// A completion channel.
pub struct Channel {
    pub notifications: Mailbox<Handle>,
    /// Whether its owner sleeps in [`Engine::await_channel`], and not in an event loop of its own.
    pub sleeps_here: AtomicBool,
}

impl Engine {
    pub fn callers_are_in_charge(&self) -> bool {
        self.callers_in_charge.load(Relaxed)
    }

    /// Does a round of the engine's work, unless somebody else is at it.
    pub fn visit_if_free(&self, is_served: impl Fn() -> bool) {
        if let Some(mut state) = self.state.try_lock() {
            self.rebuffs.store(0, Relaxed);
            self.visit(&mut state, is_served);
        } else if self.rebuffs.fetch_add(1, Relaxed) % SPINS == SPINS - 1 {
            // The holder may be waiting for this very core.
            std::thread::yield_now();
        }
    }

    fn visit(&self, state: &mut State, is_served: impl Fn() -> bool) {
        let now = Instant::now();
        if self.sleepers.load(Relaxed) <= 1 {
            state.attendance.visited(now);
            self.announce(state);
        }
        let is_in_a_hurry = state.attendance.is_in_conversation();
        self.read(state, now, || is_in_a_hurry && is_served());
        if state.transport.owes_only_an_ack() {
            if is_served() {
                state.attendance.handed_over(now);
            }
            if state.attendance.expects_reply(now) {
                return self.rouse_if_late(state, false);
            }
        }
        self.answer(state);
    }

    /// For a caller that will sleep where it cannot do the engine's work.
    pub fn dismiss_callers(&self) {
        if self.callers_are_in_charge() {
            let state = &mut *self.lock();
            state.attendance.dismiss(Instant::now());
            self.announce(state);
        }
    }

    /// Tells everybody of a change in who is in charge.
    pub(super) fn announce(&self, state: &mut State) {
        let in_charge = state.attendance.standby().is_some();
        if in_charge != self.callers_are_in_charge() {
            self.callers_in_charge.store(in_charge, Relaxed);
            if let Thread::AsleepUntil(_) = state.thread {
                state.thread = Thread::Awake;
                self.bell.ring();
            }
        }
    }

    /// The seam's `sleep`. One sleeper can stand in for the thread; several would wait for each other.
    pub fn await_channel(
        &self,
        channel: &Channel,
        descriptors: [BorrowedFd; 2],
        timeout: Option<Duration>,
    ) -> Result<[PollFlags; 2], Errno> {
        if timeout == Some(Duration::ZERO) {
            return poll_readable(descriptors, timeout);
        }
        channel.sleeps_here.store(true, Relaxed);
        if self.sleepers.fetch_add(1, Relaxed) > 0 {
            self.dismiss_callers();
        }
        let outcome = if self.callers_are_in_charge() {
            self.stand_in(channel, descriptors, timeout)
        } else {
            poll_readable(descriptors, timeout)
        };
        self.sleepers.fetch_sub(1, Relaxed);
        outcome
    }

    fn stand_in(
        &self,
        Channel { notifications, .. }: &Channel,
        [channel, other]: [BorrowedFd; 2],
        timeout: Option<Duration>,
    ) -> Result<[PollFlags; 2], Errno> {
        // No reply is coming for an ACK to go with.
        self.with(|_, _| ());
        let timeout = Some(timeout.map_or(LONGEST_WATCH, |timeout| timeout.min(LONGEST_WATCH)));
        let sockets = self.sockets();
        let [mut notified, other, data] =
            poll_readable([channel, other, sockets.data.as_fd()], timeout)?;
        let visit = || self.visit(&mut self.lock(), || notifications.len() > 0);
        if !data.is_empty() && notifications.muted(visit) {
            notified |= PollFlags::IN;
        }
        Ok([notified, other])
    }
}
