//! Decides who reads the data socket. While the program polls often, its own threads ("callers")
//! do, which saves waking the engine thread. The arbiter also decides whether the program replies
//! so soon that an ACK can wait and go out with the reply.
//!
//! The engine reports each poll and post, and passes the time in.

use std::time::{Duration, Instant};

/// How often the decision is made. The thread takes over at most one and a half intervals after the
/// last poll, which is less than the shortest resend timeout.
const INTERVAL: Duration = Duration::from_millis(1);
/// How many polls in an interval count as frequent.
const MIN_POLLS: u32 = 6;
/// Callers that drive the engine for fewer intervals have cost more than they saved.
const MIN_USEFUL_INTERVALS: u32 = 2;
const MAX_BACKOFF: Duration = Duration::from_millis(64);
/// How long an ACK waits for a reply.
const MAX_ACK_DELAY: Duration = Duration::from_micros(50);

pub struct Arbiter {
    /// For how many intervals callers have driven the engine, if they do.
    callers_drive: Option<u32>,
    interval_end: Instant,
    polls: u32,
    last_poll: Instant,
    backoff: Duration,
    /// When a caller was handed a message that has had no reply yet.
    unanswered: Option<Instant>,
    replies_promptly: bool,
}

impl Arbiter {
    pub fn new(now: Instant) -> Self {
        Self {
            callers_drive: None,
            interval_end: now,
            polls: 0,
            last_poll: now,
            backoff: INTERVAL,
            unanswered: None,
            replies_promptly: false,
        }
    }

    /// While callers drive: the time until which the engine thread may ignore the data socket.
    pub fn standby(&self) -> Option<Instant> {
        self.callers_drive.map(|_| self.interval_end)
    }

    /// A caller has looked at the socket.
    pub fn on_poll(&mut self, now: Instant) {
        self.decide(now);
        (self.polls, self.last_poll) = (self.polls.saturating_add(1), now);
    }

    /// Decides who drives next, if the interval is over.
    pub fn decide(&mut self, now: Instant) {
        if now < self.interval_end {
            return;
        }
        let is_frequent = self.polls >= MIN_POLLS && now < self.last_poll + INTERVAL / 2;
        (self.polls, self.interval_end) = (0, now + INTERVAL);
        if is_frequent {
            self.callers_drive =
                Some(self.callers_drive.map_or(0, |intervals| intervals.saturating_add(1)));
        } else if self.callers_drive.is_some() {
            self.hand_to_thread(now);
        }
    }

    /// Hands the engine back to its thread. If the callers drove only briefly, the thread keeps it
    /// twice as long as last time.
    pub fn hand_to_thread(&mut self, now: Instant) {
        if let Some(intervals) = self.callers_drive.take() {
            self.backoff = if intervals < MIN_USEFUL_INTERVALS {
                MAX_BACKOFF.min(self.backoff * 2)
            } else {
                INTERVAL
            };
            (self.polls, self.interval_end) = (0, now + self.backoff);
        }
    }

    /// A poll has given its caller a completion, and an ACK to the peer is pending.
    pub fn on_delivery(&mut self, now: Instant) {
        self.replies_promptly &= self.unanswered.replace(now).is_none();
    }

    pub fn on_post(&mut self, now: Instant) {
        if let Some(since) = self.unanswered.take() {
            self.replies_promptly = now < since + MAX_ACK_DELAY;
        }
    }

    /// Whether callers drive, and replied promptly to the last message.
    pub fn is_ping_pong(&self) -> bool {
        self.callers_drive.is_some() && self.replies_promptly
    }

    /// Whether an ACK may wait. If no reply comes, the thread sends it at the end of the interval.
    pub fn expects_reply(&self, now: Instant) -> bool {
        self.is_ping_pong() && self.unanswered.is_some_and(|since| now < since + MAX_ACK_DELAY)
    }
}
