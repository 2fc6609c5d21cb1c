//! How requests end: completions, the queue that yields them, and the channel that announces them.
//!
//! - `queue` is the completion queue, `polling` and `fetched` poll it, and `waiting` and `bell`
//!   sleep on it.
//! - `queue_id` finds the queue that a work completion belongs to, `tracked` holds that queue's
//!   requests, and `slot` is one of them.
//! - `outcome`, `status` and `sender` are what the program gets.
//! - `event` brings news that does not come from the device, such as a queue pair's destruction.
//! - `watch` and `monitor` serve the keepalive, which runs on another thread.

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
