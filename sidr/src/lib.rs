//! Service ID resolution (SIDR), which finds the queue pair behind a datagram service, for both
//! sides.
//!
//! It does no I/O and reads no clock. MADs, calls and the time go into [`Lookups`]. After each,
//! drain [`Lookups::poll_transmit`] and [`Lookups::poll_event`], and call
//! [`Lookups::handle_timers`] when [`Lookups::next_deadline`] comes.
//!
//! The manager in `ibcm_cm_core::id` owns the one `Lookups` of a stack. Functions named `cm_*` are
//! in Linux's `drivers/infiniband/core/cm.c`.
//!
//! # Modules
//!
//! - `lookups`: the tables, and the entry point for MADs.
//! - `client`, `outgoing`: our own lookups, and their resends.
//! - `server`, `incoming`: the lookups of peers, and our answers.

#![forbid(unsafe_code)]

mod client;
mod incoming;
mod lookups;
mod outgoing;
mod server;
#[cfg(test)]
mod tests;

pub use incoming::{Answer, Incoming, NotPending};
pub use lookups::{LookupId, Lookups};
pub use outgoing::{Event, LookupParams};
