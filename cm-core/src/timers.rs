//! A connection's one timer: it resends a message, or ends time-wait.

use std::time::{Duration, Instant};

use ibcm_mad::cm::Message;
use ibcm_mad::{CommId, Timeout};

use crate::connection::{Connection, Hold, Unanswered};
use crate::link::round_trip;
use crate::{Endpoint, Event, State};

/// A peer names our intervals, and must make us neither flood it nor hold its state for hours.
pub(crate) fn bounded(interval: Duration) -> Duration {
    interval.clamp(Duration::from_millis(1), Timeout::from_exponent(24).duration())
}

impl Connection {
    /// A subnet manager may name lifetimes of over a second, which would leave a connect few tries.
    fn resend_interval(&self) -> Duration {
        let timeout = self.cm_timeout.duration();
        let travel = round_trip(&self.link.path).duration().min(timeout / 8);
        bounded(if self.active { timeout + travel } else { timeout })
    }

    pub(crate) fn time_wait(&self) -> Duration {
        bounded(self.ack_timeout.duration())
    }
}

impl Endpoint {
    /// When [`handle_timers`](Self::handle_timers) next has work.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    /// Fires the timers that are due. Feed in waiting MADs first: they may be the answers.
    pub fn handle_timers(&mut self, now: Instant) {
        while let Some(&(_, id)) = self.deadlines.first().filter(|(deadline, _)| *deadline <= now) {
            self.fire(now, id);
        }
    }

    /// Whether a connection has ended because our DREQ was never answered.
    pub fn disconnect_timed_out(&self, id: CommId) -> bool {
        self.connections
            .get(&id)
            .is_some_and(|connection| connection.hold == Hold::HeldAfterSilence)
    }

    /// Whether a connection has ended with the peer's DREP, so that the peer is sure to be done.
    pub fn disconnect_was_answered(&self, id: CommId) -> bool {
        self.connections.get(&id).is_some_and(|connection| connection.hold == Hold::HeldAfterAnswer)
    }

    pub(crate) fn fire(&mut self, now: Instant, id: CommId) {
        let connection = self.connection(id);
        if let Some(unanswered) =
            connection.unanswered.as_mut().filter(|left| left.resends_left > 0)
        {
            unanswered.resends_left -= 1;
            self.resend(id);
            return self.restart_resend_timer(now, id);
        }
        let (event, next) = match connection.state {
            State::Established => return self.end_proposal(id, None),
            State::DisconnectSent => {
                if !connection.is_released() {
                    connection.hold = Hold::HeldAfterSilence;
                }
                (Event::Disconnected, State::TimeWait)
            }
            State::TimeWait => (Event::TimeWaitOver, State::Idle),
            _ => (Event::TimedOut, State::Idle),
        };
        self.report(id, event);
        self.enter(now, id, next);
    }

    /// Enters `state`, and sends `message` until something ends that state.
    pub(crate) fn send_until_answered(
        &mut self,
        now: Instant,
        id: CommId,
        state: State,
        message: Message,
    ) {
        self.enter(now, id, state);
        let transaction_id = self.connection(id).transaction_id;
        self.send_repeatedly(now, id, transaction_id, message);
    }

    pub(crate) fn send_repeatedly(
        &mut self,
        now: Instant,
        id: CommId,
        transaction_id: u64,
        message: Message,
    ) {
        let via = self.connection(id).link.via();
        let mad = self.transmit(via, transaction_id, message).clone();
        let connection = self.connection(id);
        connection.unanswered = Some(Box::new(Unanswered {
            mad,
            resends_left: connection.max_resends,
            interval: connection.resend_interval(),
            extended_by_receipt: false,
        }));
        self.restart_resend_timer(now, id);
    }

    pub(crate) fn resend(&mut self, id: CommId) {
        let connection = self.connection(id);
        if let Some(mad) = connection.unanswered.as_ref().map(|unanswered| unanswered.mad.clone()) {
            let via = connection.link.via();
            self.counters.resent += 1;
            self.transmit(via, mad.transaction_id, mad.message);
        }
    }

    pub(crate) fn restart_resend_timer(&mut self, now: Instant, id: CommId) {
        let interval =
            self.connection(id).unanswered.as_ref().map(|unanswered| unanswered.interval);
        let deadline = interval.map(|interval| now + self.choices.jitter(interval));
        self.set_deadline(id, deadline);
    }

    pub(crate) fn set_deadline(&mut self, id: CommId, deadline: Option<Instant>) {
        if let Some(old) = std::mem::replace(&mut self.connection(id).deadline, deadline) {
            self.deadlines.remove(&(old, id));
        }
        self.deadlines.extend(deadline.map(|deadline| (deadline, id)));
    }
}
