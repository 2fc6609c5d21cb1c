//! Plays captured CM, SIDR and SA conversations against ibcm's state machines.
//!
//! `cm`, `sidr` and `sa` each drive a real state machine to send what the trace shows, and
//! `compare` names the first field that differs. The module does no I/O and reads no clock.

mod choices;
mod cm;
mod compare;
mod frame;
mod report;
mod sa;
mod sidr;

use std::time::Instant;

use crate::Conversation;
use crate::conversation::Kind;
use crate::replay::report::Gaps;
pub use crate::replay::report::{Difference, Protocol, Report, Verdict};

/// Plays a conversation on a virtual clock that begins at `start`. Returns `None` if its management
/// class is neither the CM nor the SA.
pub fn play(start: Instant, conversation: &Conversation) -> Option<Report> {
    let protocol = match conversation.kind {
        Kind::Connection | Kind::Other(ibcm_mad::cm::CLASS) => Protocol::Cm,
        Kind::Lookup => Protocol::Sidr,
        Kind::Query | Kind::Report | Kind::Other(ibcm_mad::sa::CLASS) => Protocol::Sa,
        Kind::Other(_) => return None,
    };
    let (mut gaps, first, mads) =
        (Gaps::default(), conversation.mads().next()?, conversation.entries.len());
    if mads == Conversation::MAX_ENTRIES {
        gaps.skip(conversation.mads().last()?.frame, "the conversation is too long");
    }
    let outcome = match protocol {
        Protocol::Cm => frame::of_cm(conversation).and_then(|it| cm::play(start, &it, &mut gaps)),
        Protocol::Sidr => {
            frame::of_cm(conversation).and_then(|it| sidr::play(start, &it, &mut gaps))
        }
        Protocol::Sa => frame::of_sa(conversation).and_then(|it| sa::play(start, &it, &mut gaps)),
    };
    let (first_frame, source, destination) = (first.frame, first.source, first.destination);
    Some(Report {
        protocol,
        first_frame,
        source,
        destination,
        mads,
        verdict: gaps.verdict(outcome),
    })
}
