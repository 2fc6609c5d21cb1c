//! The connection state machine of the InfiniBand CM, for both sides.
//!
//! It does no I/O and reads no clock. MADs, calls and the time go into an [`Endpoint`]. After each,
//! drain [`Endpoint::poll_transmit`] and [`Endpoint::poll_event`], and call
//! [`Endpoint::handle_timers`] when [`Endpoint::next_deadline`] comes.

#![forbid(unsafe_code)]

mod alternate;
mod calls;
mod closed;
mod connection;
mod endpoint;
mod event;
mod free_list;
pub mod id;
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
pub use closed::ClosedRequests;
pub use connection::{ReadDepths, State};
pub use endpoint::{Endpoint, WrongState};
pub use event::{Event, Incoming};
pub use ibcm_mad::agent::{
    Choices, Counters, CountingChoices, Dropped, Latencies, Origin, PortId, RandomChoices, Rejects,
    Transmit, Via,
};
pub use inspect::Snapshot;
pub use link::{Link, LocalPort};
pub use recovery::Recovery;
pub use sharing::CommIds;
