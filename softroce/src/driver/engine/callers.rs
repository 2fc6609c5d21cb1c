//! Lets the program's own threads do the engine's work while they poll a completion queue or sleep
//! on a channel. That saves waking the engine thread. `backend` calls in here, and the arbiter
//! decides when the engine thread stands by.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ibcm_datapath::backend::{Handle, poll_readable};
use rustix::event::PollFlags;
use rustix::io::Errno;

use super::{Engine, State, Thread};
use crate::driver::event_queue::EventQueue;

/// The longest that a caller sleeps on the data socket. A sleeper keeps the socket open, which
/// would stop a device that has moved from freeing its old address.
const MAX_SLEEP: Duration = Duration::from_millis(10);
/// Polls in a row that find the engine busy, before the poller yields.
const SPINS: usize = 64;

/// A completion channel.
pub struct Channel {
    pub notifications: EventQueue<Handle>,
    /// Whether its owner sleeps in [`Engine::await_channel`], and not in an event loop of its own.
    pub sleeps_here: AtomicBool,
}

impl Engine {
    pub fn callers_drive(&self) -> bool {
        self.callers_drive.load(Relaxed)
    }

    /// Does one round of the engine's work, unless another thread holds the lock.
    pub fn try_drive(&self, has_completion: impl Fn() -> bool) {
        if let Some(mut state) = self.state.try_lock() {
            self.failed_locks.store(0, Relaxed);
            self.drive_as_caller(&mut state, has_completion);
        } else if self.failed_locks.fetch_add(1, Relaxed) % SPINS == SPINS - 1 {
            // The holder may be waiting for this very core.
            std::thread::yield_now();
        }
    }

    fn drive_as_caller(&self, state: &mut State, has_completion: impl Fn() -> bool) {
        if state.send_port.is_paused {
            return;
        }
        let now = Instant::now();
        if self.sleepers.load(Relaxed) <= 1 {
            state.arbiter.on_poll(now);
            self.publish_driver(state);
        }
        let is_ping_pong = state.arbiter.is_ping_pong();
        self.read(state, now, || is_ping_pong && has_completion());
        if state.transport.has_only_an_ack() {
            if has_completion() {
                state.arbiter.on_delivery(now);
            }
            if state.arbiter.expects_reply(now) {
                return self.wake_thread_if_needed(state, false);
            }
        }
        self.answer(state);
    }

    /// Hands the engine back to its thread, for a caller that will sleep where it cannot do the
    /// engine's work.
    pub fn hand_to_thread(&self) {
        if self.callers_drive() {
            let state = &mut *self.lock();
            state.arbiter.hand_to_thread(Instant::now());
            self.publish_driver(state);
        }
    }

    /// Publishes a change in who drives the engine, and wakes the engine thread to act on it.
    pub(super) fn publish_driver(&self, state: &mut State) {
        let callers_drive = state.arbiter.standby().is_some();
        if callers_drive != self.callers_drive() {
            self.callers_drive.store(callers_drive, Relaxed);
            if let Thread::AsleepUntil(_) = state.thread {
                state.thread = Thread::Awake;
                self.wakeup.raise();
            }
        }
    }

    /// Implements the back end's `sleep`. A single sleeper can read the socket in place of the
    /// engine thread. Several would wait for each other, so then the thread takes over.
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
            self.hand_to_thread();
        }
        let outcome = if self.callers_drive() {
            self.sleep_and_drive(channel, descriptors, timeout)
        } else {
            poll_readable(descriptors, timeout)
        };
        self.sleepers.fetch_sub(1, Relaxed);
        outcome
    }

    fn sleep_and_drive(
        &self,
        Channel { notifications, .. }: &Channel,
        [channel, other]: [BorrowedFd; 2],
        timeout: Option<Duration>,
    ) -> Result<[PollFlags; 2], Errno> {
        // The caller is going to sleep, so send any ACK that is waiting for its reply.
        self.with(|_, _| ());
        let timeout = Some(timeout.map_or(MAX_SLEEP, |timeout| timeout.min(MAX_SLEEP)));
        let sockets = self.sockets();
        let [mut notified, other, data] =
            poll_readable([channel, other, sockets.data.as_fd()], timeout)?;
        let drive_as_caller = || self.drive_as_caller(&mut self.lock(), || notifications.len() > 0);
        if !data.is_empty() && notifications.muted(drive_as_caller) {
            notified |= PollFlags::IN;
        }
        Ok([notified, other])
    }
}
