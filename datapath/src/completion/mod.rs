//! How requests end: completions, the queue that yields them, and the bell that announces them.

mod bell;
mod lane;
mod notice;
mod outcome;
mod queue;
mod route;
mod sender;
mod slot;
mod watch;

pub use bell::{Bell, Wake};
pub(crate) use lane::Lane;
pub(crate) use notice::{Mailbox, Notice};
pub use outcome::{Completion, Kind, WcStatus};
pub use queue::{CompletionQueue, Completions};
pub(crate) use route::{Ended, Route, SharedRoute};
pub use sender::{HEADER_ROOM, Sender, SenderRoute};
pub(crate) use slot::{Concerns, Slot};
pub use watch::Sign;
pub(crate) use watch::{PROBE, Watch};
