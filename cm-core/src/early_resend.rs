//! Early resends: extra copies of a REQ, REP or DREQ, besides those that the REQ announces.

use std::time::Instant;

use ibcm_mad::CommId;
use ibcm_sys::Nanos;

use crate::Endpoint;

impl Endpoint {
    /// A message has been given `waited`, and looks lost.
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

    /// The peer has answered what a connection was resending.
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
