//! Reads captures of MADs, and says what happened in them.
//!
//! A [`Reader`] finds the MADs of one file, and [`Merged`] those of several. [`Conversations`]
//! groups them. Each [`Conversation`] has a [`Diagnosis`], and can be [replayed](replay). All of it
//! streams.
//!
//! The modules, in the order in which a MAD passes through them:
//!
//! - `read` parses one file into `captured` MADs, and `merge` aligns the clocks of several.
//! - `content` parses a MAD, and `table` reassembles an SA's RMPP segments.
//! - `grouping` assigns each MAD to a `conversation`.
//! - `losses` and `diagnosis` work out what went wrong.
//! - `ladder` and `json` print, with the help of `summary`, `fields` and `nvme`.
//! - [`replay`] compares a conversation with ibcm's state machines.

#![forbid(unsafe_code)]

mod captured;
mod content;
mod conversation;
mod diagnosis;
mod fields;
mod grouping;
mod json;
mod ladder;
mod losses;
mod merge;
mod nvme;
mod read;
pub mod replay;
mod summary;
mod table;
mod time;

pub use captured::{Captured, Endpoint, FrameNumber, Observation};
pub use conversation::Conversation;
pub use diagnosis::{Diagnosis, Finding, MIN_RESEND_INTERVAL};
pub use grouping::Conversations;
pub use merge::Merged;
pub use read::{Error, Reader, Warning};
pub use time::Time;
