//! Holds queries to the SA back, so that few are unanswered at a time. `worker` sends through it.
//!
//! A few hundred queries fill the sockets between ibsim and OpenSM in both directions, and the two
//! then deadlock.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::packet::Packet;

/// The most unanswered queries. Those of nine clients still fit in one socket.
const MAX_UNANSWERED: usize = 24;
/// After this a query counts as lost.
const TIMEOUT: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct SaThrottle {
    pub held: VecDeque<Packet>,
    /// Each one's transaction, and when it counts as lost.
    unanswered: VecDeque<(u64, Instant)>,
}

impl SaThrottle {
    /// The next query, if it may go now.
    pub fn release(&mut self, now: Instant) -> Option<Packet> {
        self.unanswered.retain(|(_, lost)| now < *lost);
        if self.unanswered.len() >= MAX_UNANSWERED {
            return None;
        }
        let query = self.held.pop_front()?;
        self.unanswered.push_back((query.transaction(), now + TIMEOUT));
        Some(query)
    }

    /// Takes note of an answer, or of a query that has come back.
    pub fn complete(&mut self, transaction: u64) {
        if let Some(index) = self.unanswered.iter().position(|(it, _)| *it == transaction) {
            self.unanswered.remove(index);
        }
    }

    /// When a held query may go even if nothing is answered.
    pub fn deadline(&self) -> Option<Instant> {
        self.unanswered.front().map(|(_, lost)| *lost).filter(|_| !self.held.is_empty())
    }
}
