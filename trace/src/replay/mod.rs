//! Plays captured CM, SIDR and SA conversations against ibcm's state machines.
//!
//! It does no I/O and reads no clock. [`Replay::add`] each MAD of a capture, then [`Replay::play`].

mod choices;
mod cm;
mod compare;
mod grouping;
mod report;
mod sa;
mod sidr;

use std::time::Instant;

use crate::Captured;
use crate::replay::grouping::{Conversation, Conversations, Mads};
pub use crate::replay::report::{Difference, Protocol, Report, Verdict};
use crate::replay::report::{Gaps, Stop};

/// The conversations of one capture.
#[derive(Default)]
pub struct Replay {
    conversations: Conversations,
}

impl Replay {
    /// Takes the capture's next MAD. One of another class than CM or SA is passed over.
    pub fn add(&mut self, captured: &Captured) {
        self.conversations.add(captured);
    }

    /// Plays each conversation, in the order in which they began. Virtual clocks begin at `start`.
    pub fn play(self, start: Instant) -> impl Iterator<Item = Report> {
        self.conversations.all.into_iter().map(move |conversation| play(start, &conversation))
    }
}

fn play(start: Instant, conversation: &Conversation) -> Report {
    let mut gaps = Gaps::default();
    if let Some(frame) = conversation.cut_at {
        gaps.skip(frame, "the conversation is too long");
    }
    let (protocol, outcome) = match &conversation.mads {
        Mads::Cm(frames) => (Protocol::Cm, cm::play(start, frames, &mut gaps)),
        Mads::Sidr(frames) => (Protocol::Sidr, sidr::play(start, frames, &mut gaps)),
        Mads::Sa(frames) => (Protocol::Sa, sa::play(start, frames, &mut gaps)),
        Mads::Unreadable(protocol, why) => {
            (*protocol, Err(Stop::unsupported(conversation.first_frame, why)))
        }
    };
    Report {
        protocol,
        first_frame: conversation.first_frame,
        source: conversation.source,
        destination: conversation.destination,
        mads: conversation.count,
        verdict: gaps.verdict(outcome),
    }
}
