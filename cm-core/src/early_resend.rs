//! Early resends: extra copies of a REQ, REP or DREQ, besides those that the REQ announces.
//!
//! `loss` decides when a message first looks lost. This module then resends it at doubling
//! intervals, until the announced interval is the shorter one. Linux has no early resends.

use std::time::Instant;

use ibcm_mad::CommId;
use ibcm_sys::Nanos;

use crate::Endpoint;

impl Endpoint {
    /// Resends a message that looks lost after a wait of `waited`, and doubles the next wait. No
    /// copy is sent while the peer is still answering earlier messages.
    pub(crate) fn back_off(&mut self, now: Nanos, id: CommId, waited: Nanos) {
        let Some(unanswered) = self.connections.get_mut(&id).and_then(|it| it.unanswered.as_mut())
        else {
            return;
        };
        let Some(early_resend) = &mut unanswered.early_resend else { return };
        let is_queued = early_resend
            .backoff
            .is_some_and(|(due, wait)| self.loss.is_queued(&early_resend.message, due - wait));
        let wait = 2 * waited;
        early_resend.backoff =
            (wait < unanswered.interval).then(|| (now + self.choices.jittered(wait), wait));
        let (deadline, is_early) = (unanswered.deadline(), waited < unanswered.interval);
        self.set_deadline(id, Some(deadline));
        if is_early && !is_queued {
            self.resend(id);
        }
    }

    /// Tells the loss detector that the connection's message was answered, and ends its early
    /// resends.
    pub(crate) fn record_answer(&mut self, now: Instant, id: CommId) {
        let connection = self.connections.get_mut(&id).expect("the connection was looked up");
        let Some(unanswered) = &mut connection.unanswered else { return };
        if let Some(early_resend) = &unanswered.early_resend {
            let answer = (self.clock.read(now), early_resend.was_resent);
            self.loss.remove(&early_resend.message, Some(answer), &mut *self.choices);
        }
        unanswered.early_resend = None;
    }
}
