//! The rules that only our own class version has.
//!
//! A client whose REQ in version 2 found no listener asks again in ours, as ibcm may be listening
//! beside the kernel's CM. Linux never answers that, so the client waits only a moment. A listener
//! that needs longer says so with an MRA, and then the usual timeouts apply.

use std::time::{Duration, Instant};

use ibcm_mad::cm::{Answered, BESIDE_KERNEL_VERSION, CmMad, Message, Reject, RejectReason};
use ibcm_mad::{CommId, Timeout};
use ibcm_sys::{MILLISECOND, Nanos, nanos};

use crate::{Endpoint, State, Via};

/// A request in our own class version that has waited this long for its answer gets an MRA.
pub const MRA_DELAY: Duration = Duration::from_millis(50);
/// The time that our MRA asks for, about 69 s, as on Linux (`CMA_CM_MRA_SETTING`).
pub const SERVICE_TIMEOUT: Timeout = Timeout::from_exponent(24);

/// The resend interval of a shortened wait. With the most jitter, five of these come to 0.25 s.
const BRIEF_INTERVAL: Nanos = 44 * MILLISECOND;
const BRIEF_RESENDS: u8 = 4;

impl Endpoint {
    /// Makes a REQ that was just sent end in [`Event::Ignored`](crate::Event::Ignored) within 0.25
    /// s, unless an answer or an MRA comes.
    pub fn shorten_wait(&mut self, now: Instant, id: CommId) {
        let connection = self.connections.get_mut(&id).filter(|it| it.state == State::RequestSent);
        let Some(unanswered) = connection.and_then(|it| it.unanswered.as_mut()) else { return };
        if let Some(early_resend) = unanswered.early_resend.take() {
            self.loss.remove(&early_resend.message, None, &mut *self.choices);
        }
        (unanswered.interval, unanswered.resends_left) = (BRIEF_INTERVAL, BRIEF_RESENDS);
        unanswered.is_brief = true;
        let now = self.clock.read(now);
        self.restart_resend_timer(now, id);
    }

    /// Undoes [`shorten_wait`](Self::shorten_wait), because an MRA has shown that a listener
    /// exists.
    pub(crate) fn restore_wait(&mut self, now: Instant, id: CommId) {
        if let Some(brief) = self.connection(id).unanswered.take_if(|it| it.is_brief) {
            self.send_repeatedly(now, id, brief.mad.transaction_id, brief.mad.message);
            // Only the timer had to be reset. The peer has the REQ, so the new copy is taken back.
            self.transmits.pop_back();
            self.counters.sent -= 1;
        }
    }

    pub(crate) fn schedule_mra(&mut self, now: Instant, id: CommId) {
        let due = self.clock.read(now) + nanos(MRA_DELAY);
        self.set_deadline(id, Some(due));
    }

    /// Rejects a REP in our own class version for which we have no connection. A listener may
    /// accept after we have stopped waiting, and must not be left to time out.
    #[cold]
    pub(crate) fn reject_late_reply(&mut self, via: &Via, mad: &CmMad) {
        if let (BESIDE_KERNEL_VERSION, Message::Reply(reply)) = (mad.class_version, &mad.message) {
            let reject =
                Reject::new(reply.receiver, reply.sender, Answered::Reply, RejectReason::Timeout);
            self.transmit(*via, (mad.class_version, mad.transaction_id), Message::Reject(reject));
        }
    }
}
