//! The result of replaying a conversation: the public `Report`, and the `Stop` and `Gaps` from
//! which its verdict is made.

use std::fmt::{self, Display};

use crate::Endpoint;

/// The kind of a conversation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    /// A connection, from REQ to DREP.
    Cm,
    /// The lookup of a datagram service.
    Sidr,
    /// A request to the subnet administrator, or a Report from it.
    Sa,
}

impl Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cm => "CM",
            Self::Sidr => "SIDR",
            Self::Sa => "SA",
        })
    }
}

/// One conversation, played.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    /// Its kind.
    pub protocol: Protocol,
    /// Where it begins in the capture.
    pub first_frame: u64,
    /// Who sent that frame.
    pub source: Endpoint,
    /// Whom that frame was sent to.
    pub destination: Endpoint,
    /// How many MADs it has.
    pub mads: usize,
    /// How it went.
    pub verdict: Verdict,
}

/// How a conversation compares with our state machines.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// We do what the trace shows, all of it.
    Clean,
    /// The trace lacks this part of it. What could be played agrees.
    Partial(String),
    /// For this reason, some or all of it cannot be played. The rest agrees.
    NotReplayed(String),
    /// We do something else.
    Differs(Difference),
}

/// The first point at which we and a trace disagree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Difference {
    /// The frame's number.
    pub frame: u64,
    /// The name of its message.
    pub message: String,
    /// The field, or the attribute of our queue pair.
    pub field: String,
    /// Its value by the trace.
    pub trace: String,
    /// Its value by our state machine.
    pub ours: String,
}

impl Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { frame, message, field, trace, ours } = self;
        write!(f, "frame {frame}, {message}, {field}: the trace has {trace}, ibcm has {ours}")
    }
}

/// Why play ends early.
pub(crate) enum Stop {
    Differs(Box<Difference>),
    Partial(String),
    Unsupported(String),
}

pub(crate) type Outcome<T = ()> = Result<T, Stop>;

impl Stop {
    pub fn unsupported(frame: u64, why: impl Display) -> Self {
        Self::Unsupported(format!("frame {frame}: {why}"))
    }

    pub fn begins_late(message: impl Display) -> Self {
        Self::Partial(format!("the trace begins at its {message}"))
    }

    pub fn ends_early(message: impl Display) -> Self {
        Self::Partial(format!("the trace has no answer to its {message}"))
    }
}

/// The first thing that play passed over, which keeps a conversation from being clean.
#[derive(Default)]
pub(crate) struct Gaps(Option<String>);

impl Gaps {
    pub fn skip(&mut self, frame: u64, why: impl Display) {
        self.0.get_or_insert_with(|| format!("frame {frame}: {why}"));
    }

    /// Copies a field that ibcm's API cannot set from the trace, and notes a gap if that changed
    /// it.
    pub fn adopt<T: PartialEq + Copy>(&mut self, frame: u64, field: &str, ours: &mut T, trace: T) {
        if std::mem::replace(ours, trace) != trace {
            self.skip(frame, format_args!("no call of ibcm sets this message's {field}"));
        }
    }

    pub fn verdict(self, outcome: Outcome) -> Verdict {
        match (outcome, self.0) {
            (Err(Stop::Differs(difference)), _) => Verdict::Differs(*difference),
            (Err(Stop::Unsupported(why)), _) | (_, Some(why)) => Verdict::NotReplayed(why),
            (Err(Stop::Partial(what)), None) => Verdict::Partial(what),
            (Ok(()), None) => Verdict::Clean,
        }
    }
}
