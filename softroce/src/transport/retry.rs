//! The requester's resend timer: when to send again, and when to give up.
//!
//! Unlike an adapter, we resend after the measured round trip, which is usually far shorter than
//! the queue pair's ACK timeout. The ACK timeout and the retry count decide how long the peer may
//! stay silent before the request fails.

use std::time::{Duration, Instant};

use super::congestion::MIN_TIMEOUT;
use super::endpoint::Context;

const MAX_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_DOUBLINGS: u32 = 10;

#[derive(Default)]
pub struct Retry {
    pub deadline: Option<Instant>,
    silent_since: Option<Instant>,
    /// Timeouts in this silence.
    timeouts: u32,
    /// How many times the timeout has been doubled. It is kept until a round trip is measured
    /// again, because a round trip above the timeout could otherwise never be measured.
    doublings: u32,
    /// The packet whose answer is being timed.
    timed: Option<(u64, Instant)>,
    /// Packets below this PSN have been resent, so they are not timed: an answer could be to either
    /// copy.
    ambiguous_below: u64,
}

impl Retry {
    /// A packet that asks for an answer has gone out.
    pub fn on_sent(&mut self, sequence: u64, context: &Context) {
        if self.timed.is_none() && sequence >= self.ambiguous_below {
            self.timed = Some((sequence, context.now));
        }
        if self.deadline.is_none() {
            self.start(context);
        }
    }

    /// The peer has answered, and has everything below `sequence`.
    pub fn on_response(&mut self, sequence: u64, more_is_due: bool, context: &mut Context) {
        if let Some((_, sent)) = self.timed.take_if(|(timed, _)| *timed < sequence) {
            context.window.measured(context.now.saturating_duration_since(sent));
            self.doublings = 0;
        }
        (self.deadline, self.silent_since, self.timeouts) = (None, None, 0);
        if more_is_due {
            self.start(context);
        }
    }

    /// Starts again with all the retries, for the alternate path.
    pub fn restart(&mut self) {
        *self = Self { ambiguous_below: self.ambiguous_below, ..Self::default() };
    }

    /// Stops the timer, because no packet is in flight any more.
    pub fn stop(&mut self) {
        (self.deadline, self.timed) = (None, None);
    }

    /// Notes a timeout while packets below `sent` are outstanding. Returns whether to try again.
    pub fn timed_out(&mut self, sent: u64, context: &Context) -> bool {
        let retries = context.endpoint.attributes.retry_count.unwrap_or(0);
        self.timeouts = self.timeouts.saturating_add(1);
        self.doublings = (self.doublings + 1).min(MAX_DOUBLINGS);
        self.ambiguous_below = sent;
        self.timeouts <= retries.into() || self.end(context).is_none_or(|end| context.now < end)
    }

    fn start(&mut self, context: &Context) {
        self.silent_since.get_or_insert(context.now);
        let longest = ack_timeout(context).unwrap_or(MAX_TIMEOUT);
        let wait = (context.window.timeout() * (1 << self.doublings))
            .min(longest.clamp(MIN_TIMEOUT, MAX_TIMEOUT));
        let resend = context.now + wait;
        let end = self.end(context).filter(|&end| end > context.now + MIN_TIMEOUT);
        self.deadline = Some(end.map_or(resend, |end| end.min(resend)));
    }

    /// When the request fails if the peer stays silent, or `None` if it never does.
    fn end(&self, context: &Context) -> Option<Instant> {
        let tries = u32::from(context.endpoint.attributes.retry_count?) + 1;
        Some(self.silent_since? + ack_timeout(context)? * tries)
    }
}

/// The queue pair's ACK timeout. An exponent of 0 means none, as in Linux's `rxe_qp_from_attr`.
fn ack_timeout(context: &Context) -> Option<Duration> {
    let timeout = context.endpoint.attributes.ack_timeout?;
    (timeout.exponent() != 0).then(|| timeout.duration())
}
