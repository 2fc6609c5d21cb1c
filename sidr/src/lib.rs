//! Service ID resolution (SIDR), which finds the queue pair behind a datagram service, for both sides.
//!
//! It does no I/O and reads no clock. MADs, calls and the time go into [`Lookups`]. After each, drain
//! [`Lookups::poll_transmit`] and [`Lookups::poll_event`], and call [`Lookups::handle_timers`] when
//! [`Lookups::next_deadline`] comes.

#![forbid(unsafe_code)]

mod answering;
mod asking;
mod lookups;
mod memory;
#[cfg(test)]
mod tests;

pub use answering::{Answer, Incoming, NotPending};
pub use asking::{Event, Question};
pub use lookups::{LookupId, Lookups};
