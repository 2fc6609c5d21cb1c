//! A message that is sent again until it is answered, and when its next copy is due.
//!
//! A connection has at most one. `timers` makes and resends it, and any change of state drops it.

use ibcm_mad::cm::CmMad;
use ibcm_sys::{Nanos, SECOND};

use crate::loss::SentMessage;

/// The least time between copies while only an MRA keeps us waiting.
const MIN_RESEND_INTERVAL_AFTER_MRA: Nanos = 4 * SECOND;

#[derive(Clone)]
pub(crate) struct Unanswered {
    pub mad: CmMad,
    pub resends_left: u8,
    pub interval: Nanos,
    pub extended_by_mra: bool,
    /// Whether it is a REQ that is soon given up, unless an MRA comes.
    pub is_brief: bool,
    /// When the interval ends.
    pub due: Nanos,
    pub early_resend: Option<EarlyResend>,
}

impl Unanswered {
    pub fn deadline(&self) -> Nanos {
        let backoff = self.early_resend.as_ref().and_then(|early_resend| early_resend.backoff);
        backoff.map_or(self.due, |(early, _)| early.min(self.due))
    }
}

/// The state of the early resends of one message.
#[derive(Clone, Copy)]
pub(crate) struct EarlyResend {
    pub message: SentMessage,
    pub was_resent: bool,
    /// Once it looks lost: when the next early copy is due, and the wait that ends then.
    pub backoff: Option<(Nanos, Nanos)>,
    pub extension: Option<MraExtension>,
}

/// The time that the peer's MRAs have asked for.
#[derive(Clone, Copy)]
pub(crate) struct MraExtension {
    pub until: Nanos,
    /// When a connection without early resends would give up. No MRA moves `until` beyond it.
    limit: Nanos,
}

impl EarlyResend {
    pub fn new(message: SentMessage) -> Self {
        Self { message, was_resent: false, backoff: None, extension: None }
    }

    /// Takes an MRA that asks for `extra_time`. Each MRA extends the wait, up to a limit that the
    /// first one sets.
    pub fn extend(&mut self, now: Nanos, extra_time: Nanos, resends_left: u8) {
        let first_limit = now + extra_time * (u64::from(resends_left) + 1);
        let MraExtension { until, limit } =
            self.extension.unwrap_or(MraExtension { until: now, limit: first_limit });
        self.extension =
            Some(MraExtension { until: (now + extra_time).clamp(until, limit), limit });
    }

    /// When to resend, if the announced resends are spent but an MRA's time is not.
    pub fn next_resend_after_mra(&self, now: Nanos, interval: Nanos) -> Option<Nanos> {
        let until = self.extension?.until;
        (now < until).then(|| until.min(now + interval.max(MIN_RESEND_INTERVAL_AFTER_MRA)))
    }
}
