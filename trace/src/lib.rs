//! Reads captures of MADs, and says what happened in them.
//!
//! A [`Reader`] finds the MADs of one file, and [`Merged`] those of several. [`Conversations`]
//! groups them. Each [`Conversation`] has a [`Diagnosis`], and can be [replayed](replay). All of it
//! streams.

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
