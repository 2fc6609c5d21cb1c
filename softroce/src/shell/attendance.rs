//! Whether callers come often enough for the engine thread to stand by, and whether they reply
//! soon enough for an ACK to wait for the reply. It has no clock of its own.

use std::time::{Duration, Instant};

/// How often callers are judged. One and a half of it stay below the shortest timeout.
const TERM: Duration = Duration::from_millis(1);
const FEWEST_VISITS: u32 = 6;
/// Callers that keep it up for fewer terms have cost more than they saved.
const WORTHWHILE_TERMS: u32 = 2;
const LONGEST_BAN: Duration = Duration::from_millis(64);
/// How long an ACK waits for a reply.
const PROMPTLY: Duration = Duration::from_micros(50);

pub struct Attendance {
    /// For how many terms callers have been in charge, if they are.
    in_charge: Option<u32>,
    term_end: Instant,
    visits: u32,
    last_visit: Instant,
    ban: Duration,
    /// When a caller was handed a message that has had no reply yet.
    unanswered: Option<Instant>,
    replies_promptly: bool,
}

impl Attendance {
    pub fn new(now: Instant) -> Self {
        Self {
            in_charge: None,
            term_end: now,
            visits: 0,
            last_visit: now,
            ban: TERM,
            unanswered: None,
            replies_promptly: false,
        }
    }

    /// Until when the thread may leave the socket to callers.
    pub fn standby(&self) -> Option<Instant> {
        self.in_charge.map(|_| self.term_end)
    }

    /// A caller has looked at the socket.
    pub fn visited(&mut self, now: Instant) {
        self.review(now);
        (self.visits, self.last_visit) = (self.visits.saturating_add(1), now);
    }

    /// Judges the term, if it is over.
    pub fn review(&mut self, now: Instant) {
        if now < self.term_end {
            return;
        }
        let is_diligent = self.visits >= FEWEST_VISITS && now < self.last_visit + TERM / 2;
        (self.visits, self.term_end) = (0, now + TERM);
        if is_diligent {
            self.in_charge = Some(self.in_charge.map_or(0, |terms| terms.saturating_add(1)));
        } else if self.in_charge.is_some() {
            self.dismiss(now);
        }
    }

    /// Puts the thread in charge, for longer each time that callers have not lasted.
    pub fn dismiss(&mut self, now: Instant) {
        if let Some(terms) = self.in_charge.take() {
            self.ban = if terms < WORTHWHILE_TERMS { LONGEST_BAN.min(self.ban * 2) } else { TERM };
            (self.visits, self.term_end) = (0, now + self.ban);
        }
    }

    /// A visit has given its caller a completion, and the peer is owed an ACK.
    pub fn handed_over(&mut self, now: Instant) {
        self.replies_promptly &= self.unanswered.replace(now).is_none();
    }

    pub fn posted(&mut self, now: Instant) {
        if let Some(since) = self.unanswered.take() {
            self.replies_promptly = now < since + PROMPTLY;
        }
    }

    pub fn is_in_conversation(&self) -> bool {
        self.in_charge.is_some() && self.replies_promptly
    }

    /// Whether an ACK may wait. If no reply comes, the thread sends it at the end of the term.
    pub fn expects_reply(&self, now: Instant) -> bool {
        self.is_in_conversation() && self.unanswered.is_some_and(|since| now < since + PROMPTLY)
    }
}
