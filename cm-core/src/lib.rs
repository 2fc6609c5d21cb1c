//! The connection state machine of the InfiniBand CM, for both sides.
//!
//! It does no I/O and reads no clock. MADs, calls and the time go into an [`Endpoint`]. After each,
//! drain [`Endpoint::poll_transmit`] and [`Endpoint::poll_event`], and call
//! [`Endpoint::handle_timers`] when [`Endpoint::next_deadline`] comes.

#![forbid(unsafe_code)]

mod alternate;
mod calls;
mod closed;
mod conn_table;
mod connection;
mod early_resend;
mod endpoint;
mod event;
mod free_list;
pub mod id;
mod inspect;
mod link;
mod loss;
mod migration;
mod params;
mod paths;
mod peer_key;
mod receive;
mod second_version;
mod sharing;
mod state;
#[cfg(test)]
mod tests;
mod timers;
mod unanswered;

pub use alternate::lap_path_back;
pub use closed::ClosedRequests;
pub use endpoint::Endpoint;
pub use event::{CommIds, Event, Incoming};
pub use ibcm_mad::agent::{
    Choices, Counters, CountingChoices, Dropped, Latencies, Origin, PortId, RandomChoices, Rejects,
    Transmit, Versions, Via,
};
pub use inspect::Snapshot;
pub use link::{Link, LocalPort};
pub use params::{ReadDepths, RepParams, ReqParams, ResendPolicy};
pub use second_version::{MRA_DELAY, SERVICE_TIMEOUT};
pub use state::{State, WrongState};
