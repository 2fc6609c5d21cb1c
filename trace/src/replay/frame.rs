//! Turns a conversation's entries into parsed frames, each marked with the side that sent it, for
//! the replays of CM, SIDR and SA.

use ibcm_mad::cm::{self, CmMad};
use ibcm_mad::sa::SaMad;

use crate::content::Content;
use crate::replay::compare::Location;
use crate::replay::report::{Outcome, Stop};
use crate::{Conversation, Time, table};

pub(crate) struct Frame<M> {
    pub number: u64,
    pub time: Time,
    /// For the CM, whether the sender of the first frame sent it. For the SA, whether it is a
    /// request.
    pub from_initiator: bool,
    pub mad: M,
}

impl Frame<CmMad> {
    pub fn name(&self) -> &'static str {
        self.mad.message.name()
    }

    pub fn location(&self) -> Location {
        Location { frame: self.number, message: self.name().into() }
    }
}

pub(crate) fn of_cm(conversation: &Conversation) -> Outcome<Vec<Frame<CmMad>>> {
    let (mut frames, initiator) = (Vec::new(), conversation.entries[0].side);
    for entry in &conversation.entries {
        let (number, time) = (entry.captured.frame, entry.captured.time);
        let mut mad =
            CmMad::parse(&entry.captured.bytes).map_err(|it| Stop::unsupported(number, it))?;
        // A port beside the kernel hands its MADs to the state machines in the usual version.
        mad.class_version = match mad.class_version {
            cm::CLASS_VERSION | cm::BESIDE_KERNEL_VERSION => cm::CLASS_VERSION,
            other => return Err(Stop::unsupported(number, format_args!("class version {other}"))),
        };
        frames.push(Frame { number, time, from_initiator: entry.side == initiator, mad });
    }
    Ok(frames)
}

/// The frames of an SA exchange. A table of several segments is one frame, as the kernel
/// reassembles RMPP before our client sees it.
pub(crate) fn of_sa(conversation: &Conversation) -> Outcome<Vec<Frame<SaMad>>> {
    let mut frames = Vec::new();
    for entry in &conversation.entries {
        let (number, time) = (entry.captured.frame, entry.captured.time);
        let mad = match conversation.content(entry) {
            Content::Sa(_) if matches!(table::segment(&entry.captured.bytes), Some((_, false))) => {
                continue;
            }
            Content::Sa(mad) | Content::Transfer { whole: Some(Ok(mad)), .. } => mad,
            Content::Malformed(error) => return Err(Stop::unsupported(number, error)),
            _ => continue,
        };
        frames.push(Frame { number, time, from_initiator: !mad.method.is_response(), mad });
    }
    if frames.is_empty() {
        return Err(Stop::Partial("the trace has only a part of a table".into()));
    }
    Ok(frames)
}
