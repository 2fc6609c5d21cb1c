//! The connection state machine of the InfiniBand CM, for both sides.
//!
//! It does no I/O and reads no clock. MADs, calls and the time go into an [`Endpoint`]. After each,
//! drain [`Endpoint::poll_transmit`] and [`Endpoint::poll_event`], and call
//! [`Endpoint::handle_timers`] when [`Endpoint::next_deadline`] comes.

#![forbid(unsafe_code)]

mod alarms;
mod alternate;
mod calls;
mod choices;
mod clock;
mod closed;
mod connection;
mod counters;
mod endpoint;
mod event;
mod inspect;
mod lines;
mod link;
mod names;
mod paths;
mod receive;
mod recovery;
mod sharing;
mod store;
#[cfg(test)]
mod tests;
mod timers;

pub use calls::{Acceptance, Proposal};
pub use choices::{Choices, CountingChoices, RandomChoices};
pub use closed::ClosedRequests;
pub use connection::{ReadDepths, State};
pub use counters::{Counters, Dropped, Latencies, Rejects};
pub use endpoint::{Endpoint, Transmit, WrongState};
pub use event::{Event, Incoming};
pub use inspect::Snapshot;
pub use link::{Link, LocalPort, Origin, PortId, Via};
pub use recovery::Recovery;
pub use sharing::Names;
