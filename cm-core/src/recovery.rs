//! Early resends: extra copies of a REQ, REP or DREQ, besides those that the REQ announces.

use std::time::Instant;

use ibcm_mad::CommId;

use crate::Endpoint;
use crate::lines::Ticket;
use ibcm_sys::{Nanos, SECOND};

/// Between copies while only an MRA keeps us waiting, however short the connection's interval is.
const SHORTEST_REMINDER: Nanos = 4 * SECOND;

/// How a connection makes up for lost messages. Its peer cannot tell from the REQ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Recovery {
    /// It resends at the interval that the REQ announces, as Linux does.
    Plain,
    /// It also resends a REQ, REP or DREQ as soon as that looks lost, and then at doubling intervals.
    Quick,
}

/// What quick recovery knows of an unanswered message.
#[derive(Clone, Copy)]
pub(crate) struct EarlyResend {
    pub ticket: Ticket,
    pub was_copied: bool,
    /// Once it looks lost: when the next early copy is due, and the wait that ends then.
    pub backoff: Option<(Nanos, Nanos)>,
    pub extension: Option<Extension>,
}

/// The time that the peer's MRAs have asked for.
#[derive(Clone, Copy)]
pub(crate) struct Extension {
    pub until: Nanos,
    /// Where plain recovery would give up. No MRA moves `until` beyond it.
    limit: Nanos,
}

impl EarlyResend {
    pub fn new(ticket: Ticket) -> Self {
        Self { ticket, was_copied: false, backoff: None, extension: None }
    }

    pub fn extend(&mut self, now: Nanos, asked: Nanos, resends_left: u8) {
        let first_limit = now + asked * (u64::from(resends_left) + 1);
        let Extension { until, limit } =
            self.extension.unwrap_or(Extension { until: now, limit: first_limit });
        self.extension = Some(Extension { until: (now + asked).clamp(until, limit), limit });
    }

    /// When to ask again, if the announced resends are spent but an MRA's time is not.
    pub fn next_reminder(&self, now: Nanos, interval: Nanos) -> Option<Nanos> {
        let until = self.extension?.until;
        (now < until).then(|| until.min(now + interval.max(SHORTEST_REMINDER)))
    }
}

impl Endpoint {
    /// A message has been given `waited`, and looks lost.
    pub(crate) fn back_off(&mut self, now: Nanos, id: CommId, waited: Nanos) {
        let Some(unanswered) = self.connections.get_mut(&id).and_then(|it| it.unanswered.as_mut())
        else {
            return;
        };
        let Some(haste) = &mut unanswered.haste else { return };
        let is_queued = haste
            .backoff
            .is_some_and(|(due, wait)| self.lines.is_queued(&haste.ticket, due - wait));
        let wait = 2 * waited;
        haste.backoff =
            (wait < unanswered.interval).then(|| (now + self.choices.jittered(wait), wait));
        let (deadline, is_early) = (unanswered.deadline(), waited < unanswered.interval);
        self.set_deadline(id, Some(deadline));
        if is_early && !is_queued {
            self.resend(id);
        }
    }

    /// The peer has answered what a connection was resending.
    pub(crate) fn note_answer(&mut self, now: Instant, id: CommId) {
        let connection = self.connections.get_mut(&id).expect("the connection was looked up");
        let Some(unanswered) = &mut connection.unanswered else { return };
        if let Some(haste) = &unanswered.haste {
            let answer = (self.clock.read(now), haste.was_copied);
            self.lines.leave(&haste.ticket, Some(answer), &mut *self.choices);
        }
        unanswered.haste = None;
    }
}
