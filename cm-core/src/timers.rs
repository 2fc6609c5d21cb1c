//! A connection's one timer: it resends a message, sends an MRA, or ends time-wait.
//!
//! `calls` and `alternate` start the resends here, and the owner calls `handle_timers`. Linux
//! leaves resends to its MAD layer; we make them ourselves, on every kind of port.

use std::time::Instant;

use ibcm_mad::CommId;
use ibcm_mad::cm::{Answered, CmMad, Message};
use ibcm_sys::{Nanos, earlier};

use crate::connection::Ownership;
use crate::peer_key::PeerKey;
use crate::unanswered::{EarlyResend, Unanswered};
use crate::{Endpoint, Event, ResendPolicy, State, Transmit};

impl Endpoint {
    /// When [`handle_timers`](Self::handle_timers) next has work.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.next_due(0).map(|next| self.clock.instant(next))
    }

    /// The next deadline as a clock reading. The end of a time-wait counts as `slack` later than it
    /// is.
    #[inline]
    pub(crate) fn next_due(&self, slack: Nanos) -> Option<Nanos> {
        let resend = earlier(self.deadlines.next_time(), self.loss.next_deadline());
        earlier(resend, self.time_waits.next_time().map(|end| end + slack))
    }

    /// Fires the timers that are due. Feed in waiting MADs first: they may be the answers.
    pub fn handle_timers(&mut self, now: Instant) {
        let clock = self.clock.read(now);
        while let Some(id) = self.deadlines.due(clock) {
            self.on_deadline(now, id);
        }
        while let Some(id) = self.time_waits.due(clock) {
            self.on_timeout(now, id);
        }
        while let Some((id, waited)) = self.loss.poll_lost(clock, &mut *self.choices) {
            self.back_off(clock, id, waited);
        }
    }

    /// Handles a connection's timer. With early resends it may mean an early copy, a longer wait
    /// for a busy peer, or a copy within the time that an MRA asked for.
    fn on_deadline(&mut self, instant: Instant, id: CommId) {
        let Some(&Unanswered {
            early_resend: Some(early_resend), due, interval, resends_left, ..
        }) = self.connections[&id].unanswered.as_deref()
        else {
            return self.on_timeout(instant, id);
        };
        let now = self.clock.read(instant);
        if let Some((_, waited)) = early_resend.backoff.filter(|&(early, _)| early < due) {
            self.back_off(now, id, waited);
        } else if self.loss.is_queued(&early_resend.message, now.saturating_sub(interval / 4)) {
            // The peer is still answering earlier messages, so a copy would only lengthen its
            // queue. The wait starts again, and no resend is used up.
            self.restart_resend_timer(now, id);
        } else if let Some(next) =
            early_resend.next_resend_after_mra(now, interval).filter(|_| resends_left == 0)
        {
            self.resend(id);
            self.set_due(id, next);
        } else {
            self.on_timeout(instant, id);
        }
    }

    /// Whether a connection has ended because our DREQ was never answered.
    pub fn disconnect_timed_out(&self, id: CommId) -> bool {
        self.connections
            .get(&id)
            .is_some_and(|connection| connection.ownership == Ownership::DreqTimedOut)
    }

    /// Whether a connection has ended with the peer's DREP, so that the peer is sure to be done.
    pub fn disconnect_was_answered(&self, id: CommId) -> bool {
        self.connections
            .get(&id)
            .is_some_and(|connection| connection.ownership == Ownership::DrepReceived)
    }

    /// Resends the connection's message, or gives up if no resend is left. An unanswered REQ or REP
    /// leads to idle, and an unanswered DREQ to time-wait (Linux: `cm_process_send_error`).
    pub(crate) fn on_timeout(&mut self, now: Instant, id: CommId) {
        let connection = self.connection(id);
        if let Some(unanswered) =
            connection.unanswered.as_mut().filter(|left| left.resends_left > 0)
        {
            unanswered.resends_left -= 1;
            self.resend(id);
            let now = self.clock.read(now);
            return self.restart_resend_timer(now, id);
        }
        let is_brief = connection.unanswered.as_ref().is_some_and(|it| it.is_brief);
        let (event, next) = match connection.state {
            State::RequestSent if is_brief => (Event::Ignored, State::Idle),
            State::RequestReceived => {
                self.set_deadline(id, None);
                return self.send_mra(id, Answered::Request);
            }
            State::Established => return self.end_lap(id, None),
            State::DisconnectSent => {
                if !connection.is_released() {
                    connection.ownership = Ownership::DreqTimedOut;
                }
                (Event::Disconnected, State::TimeWait)
            }
            State::TimeWait => (Event::TimeWaitOver, State::Idle),
            _ => (Event::TimedOut, State::Idle),
        };
        self.push_event(id, event);
        match next {
            State::TimeWait => self.close(now, id, next, None),
            // The request is not remembered as closed. A REQ that comes after a timeout is no late
            // copy: the peer is still asking.
            _ => self.set_state(now, id, next),
        }
    }

    /// Enters `state`, and sends `message` until something ends that state.
    #[inline(always)]
    pub(crate) fn send_until_answered(
        &mut self,
        now: Instant,
        id: CommId,
        state: State,
        message: Message,
    ) {
        self.set_state(now, id, state);
        let transaction_id = self.connection(id).transaction_id;
        self.send_repeatedly(now, id, transaction_id, message);
    }

    #[inline(always)]
    pub(crate) fn send_repeatedly(
        &mut self,
        now: Instant,
        id: CommId,
        transaction_id: u64,
        message: Message,
    ) {
        let now = self.clock.read(now);
        let connection = self.connections.get_mut(&id).expect("the connection was looked up");
        let (via, interval) = (connection.link.via(), connection.resend_interval());
        let due = now + self.choices.jittered(interval);
        let unanswered = connection.unanswered.insert(self.free_list.boxed(Unanswered {
            mad: CmMad { class_version: connection.class_version, transaction_id, message },
            resends_left: connection.max_resends,
            interval,
            extended_by_mra: false,
            is_brief: false,
            due,
            early_resend: None,
        }));
        // A LAP, the only message that an established connection repeats, is never resent early.
        // Linux does not answer it, so silence is no sign of loss.
        if connection.resend_policy == ResendPolicy::Early && connection.state != State::Established
        {
            let queue = PeerKey::queue(via.origin(), connection.state);
            unanswered.early_resend =
                Some(EarlyResend::new(self.loss.insert(now, queue, id, &mut *self.choices)));
        }
        self.counters.sent += 1;
        self.transmits.push_back(Transmit { via, mad: unanswered.mad.clone() });
        self.deadlines.set(&mut connection.deadline, Some(due), id);
    }

    pub(crate) fn resend(&mut self, id: CommId) {
        let connection = self.connection(id);
        let Some(unanswered) = &mut connection.unanswered else { return };
        if let Some(early_resend) = &mut unanswered.early_resend {
            early_resend.was_resent = true;
        }
        let (via, mad) = (connection.link.via(), unanswered.mad.clone());
        self.counters.resent += 1;
        self.transmit(via, (mad.class_version, mad.transaction_id), mad.message);
    }

    pub(crate) fn restart_resend_timer(&mut self, now: Nanos, id: CommId) {
        if let Some(interval) = self.connection(id).unanswered.as_ref().map(|it| it.interval) {
            let due = now + self.choices.jittered(interval);
            self.set_due(id, due);
        }
    }

    fn set_due(&mut self, id: CommId, due: Nanos) {
        let deadline = self.connection(id).unanswered.as_mut().map(|unanswered| {
            unanswered.due = due;
            unanswered.deadline()
        });
        self.set_deadline(id, deadline);
    }

    pub(crate) fn set_deadline(&mut self, id: CommId, deadline: Option<Nanos>) {
        let connection = self.connections.get_mut(&id).expect("the connection was looked up");
        self.deadlines.set(&mut connection.deadline, deadline, id);
    }
}
