//! How requests end: completions, the queue that yields them, and the channel that announces them.

mod bell;
mod event;
mod monitor;
mod outcome;
mod queue;
mod queue_id;
mod sender;
mod slot;
mod status;
mod tracked;
mod watch;

pub use bell::{Bell, Wake};
pub(crate) use event::{EventSender, QueueEvent};
pub(crate) use monitor::{CqMonitor, PROBE};
pub(crate) use outcome::Synthetic;
pub use outcome::{Completion, Kind};
pub use queue::{CompletionQueue, Completions};
pub(crate) use queue_id::QueueId;
pub use sender::{HEADER_ROOM, Sender, SenderRoute};
pub(crate) use slot::{Resource, Slot};
pub use status::WcStatus;
pub(crate) use tracked::{Flush, TrackedQp, TrackedSrq};
pub(crate) use watch::QpWatch;
pub use watch::Sign;
