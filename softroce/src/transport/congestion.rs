//! The congestion window and the round-trip estimate for one peer. They are local to the sender and
//! no part of InfiniBand: UDP loses packets, so we slow down as TCP does. `schedule` keeps one
//! window for each peer, and `retry` takes its timeout from it.
//!
//! The peer's socket buffer is what overflows, so all queue pairs to it share one window.
//! Read responses that we have asked for count too.

use std::time::{Duration, Instant};

const MIN_SIZE: u64 = 4;
const INITIAL_SIZE: u64 = 16;
/// The most packets that a queue pair sends before the next has its turn.
const MAX_TURN: u64 = 16;

/// The shortest resend timeout. It is above a scheduler's usual delay, and short enough that losing
/// a message's last packets costs little.
pub const MIN_TIMEOUT: Duration = Duration::from_millis(2);
const UNMEASURED_TIMEOUT: Duration = Duration::from_millis(20);

/// All sizes are in packets.
pub struct CongestionWindow {
    pub in_flight: u64,
    size: u64,
    max: u64,
    /// The slow-start threshold. Below it the window doubles in each round trip, and above it the
    /// window grows by one packet.
    threshold: u64,
    /// Packets acknowledged since the window last grew, once it has reached the threshold.
    credit: u64,
    last_cut: Option<Instant>,
    round_trip: Option<Duration>,
    deviation: Duration,
}

impl CongestionWindow {
    pub fn new(max: u64) -> Self {
        let max = max.max(MIN_SIZE);
        Self {
            in_flight: 0,
            size: INITIAL_SIZE.min(max),
            max,
            threshold: max,
            credit: 0,
            last_cut: None,
            round_trip: None,
            deviation: Duration::ZERO,
        }
    }

    /// How many packets the next queue pair may send. A turn is at most half the window, so that
    /// the next turn's ACK makes up for a lost one. The result is 0 until a whole turn fits, which
    /// keeps the number of ACKs low.
    pub fn turn(&self) -> u64 {
        let turn = (self.size / 2).min(MAX_TURN);
        if self.in_flight + turn <= self.size { turn } else { 0 }
    }

    /// How many packets one read request may ask for.
    pub fn read_piece(&self) -> u64 {
        (self.size / 2).min(self.size.saturating_sub(self.in_flight)).max(1)
    }

    pub fn delivered(&mut self, packets: u64) {
        if self.size < self.threshold {
            self.size = (self.size + packets).min(self.threshold);
        } else {
            self.credit += packets;
            if self.credit >= self.size {
                (self.credit, self.size) = (0, (self.size + 1).min(self.max));
            }
        }
    }

    /// Halves the window after a loss. One overflow of the peer's buffer hits many queue pairs, so
    /// losses within one round trip count once.
    pub fn lost(&mut self, now: Instant) {
        let round_trip = self.round_trip.unwrap_or(MIN_TIMEOUT);
        if self.last_cut.is_none_or(|cut| now >= cut + round_trip) {
            self.size = (self.size / 2).max(MIN_SIZE);
            (self.threshold, self.credit, self.last_cut) = (self.size, 0, Some(now));
        }
    }

    /// Adds a sample to the round-trip estimate, with the smoothing of RFC 6298.
    pub fn measured(&mut self, sample: Duration) {
        let (round_trip, deviation) = match self.round_trip {
            None => (sample, sample / 2),
            Some(old) => ((old * 7 + sample) / 8, (self.deviation * 3 + old.abs_diff(sample)) / 4),
        };
        (self.round_trip, self.deviation) = (Some(round_trip), deviation);
    }

    pub fn timeout(&self) -> Duration {
        let margin = (self.deviation * 4).max(MIN_TIMEOUT);
        self.round_trip.map_or(UNMEASURED_TIMEOUT, |round_trip| round_trip + margin)
    }
}
