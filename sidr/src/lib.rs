//! Service ID resolution (SIDR), which finds the queue pair behind a datagram service, for both sides.
//!
//! It does no I/O and reads no clock. MADs, calls and the time go into [`Lookups`]. After each, drain
//! [`Lookups::poll_transmit`] and [`Lookups::poll_event`], and call [`Lookups::handle_timers`] when
//! [`Lookups::next_deadline`] comes.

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
