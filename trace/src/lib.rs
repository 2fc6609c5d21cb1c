//! Reads captures of MADs, and says what happened in them.
//!
//! A [`Reader`] finds the MADs, [`Conversations`] groups them, and each [`Conversation`] has a
//! [ladder](Conversation::ladder) and [findings](Conversation::findings). All of it streams.

#![forbid(unsafe_code)]

mod captured;
mod content;
mod conversation;
mod diagnosis;
mod fields;
mod grouping;
mod json;
mod ladder;
mod nvme;
mod read;
pub mod replay;
mod summary;

pub use captured::{Captured, Endpoint};
pub use conversation::Conversation;
pub use diagnosis::{Finding, MIN_RESEND_INTERVAL};
pub use grouping::Conversations;
pub use read::{Error, Reader, Warning};
