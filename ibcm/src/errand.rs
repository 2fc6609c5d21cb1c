//! Work that goes from event to event, written once for blocking and for async callers.

use std::ops::ControlFlow;

use crate::Result;
use crate::cm::{EventChannel, EventKind};
use crate::deadline::Deadline;

/// What an errand has come to, or the errand itself if it needs another event.
pub(crate) type Progress<E> = Result<ControlFlow<<E as Errand>::Output, E>>;

/// Steps that may be slow, but of which none waits for a peer.
pub(crate) trait Errand: Sized {
    type Output;

    /// When to advance with no event. By default the host ends the step in time, with a better
    /// error than ours would be.
    fn deadline(&self) -> Deadline {
        Deadline::NEVER
    }

    fn advance(self, event: Option<EventKind>) -> Progress<Self>;

    /// Takes one step, waiting for its event until `deadline`.
    fn step(self, channel: &EventChannel, deadline: Deadline) -> Progress<Self> {
        self.advance(channel.next_by(deadline)?.map(|event| event.kind))
    }

    /// Runs it to its end on this thread.
    fn finish(mut self, channel: &EventChannel) -> Result<Self::Output> {
        loop {
            let deadline = self.deadline();
            match self.step(channel, deadline)? {
                ControlFlow::Break(output) => return Ok(output),
                ControlFlow::Continue(errand) => self = errand,
            }
        }
    }
}
