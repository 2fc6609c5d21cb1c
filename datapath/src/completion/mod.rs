//! How requests end: completions, the queue that yields them, and the channel that announces them.

mod bell;
mod event;
mod fetched;
mod monitor;
mod outcome;
mod polling;
mod queue;
mod queue_id;
mod sender;
mod slot;
mod status;
mod tracked;
mod waiting;
mod watch;

pub use bell::{Bell, Wake};
pub use event::ConnectionEnd;
pub(crate) use event::{EventSender, QueueEvent};
pub(crate) use monitor::{DeviceQueue, PROBE};
pub(crate) use outcome::Synthetic;
pub use outcome::{Completion, Kind};
pub use polling::Completions;
pub use queue::CompletionQueue;
pub(crate) use queue_id::QueueId;
pub use sender::{HEADER_ROOM, Sender, SenderRoute};
pub(crate) use slot::{Posted, PostedRing, Resource, Slot};
pub use status::WcStatus;
pub(crate) use tracked::{Flush, TrackedQp, TrackedSrq};
pub(crate) use watch::QpWatch;
pub use watch::Sign;
