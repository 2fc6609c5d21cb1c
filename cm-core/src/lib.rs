//! The connection state machine of the InfiniBand CM, for both sides.
//!
//! It does no I/O and reads no clock. MADs, calls and the time go into an [`Endpoint`]. After each,
//! drain [`Endpoint::poll_transmit`] and [`Endpoint::poll_event`], and call
//! [`Endpoint::handle_timers`] when [`Endpoint::next_deadline`] comes.
//!
//! [`id::Manager`] wraps an `Endpoint` in the rules of rdma_cm, and is what the rest of ibcm
//! drives. Where a comment names a function `cm_*`, `cma_*` or `ucma_*`, it is in `cm.c`, `cma.c`
//! or `ucma.c` of Linux's `drivers/infiniband/core`.
//!
//! # Modules
//!
//! - `calls`: what the application does. It builds REQ, REP, RTU, REJ, DREQ and DREP.
//! - `receive`: what each message from the peer does, repeats after a loss included.
//! - `timers`, `unanswered`: resends, timeouts and time-wait.
//! - `loss`, `early_resend`: resending a message as soon as it looks lost.
//! - `connection`: one connection, and the attributes that take its queue pair to RTR and RTS.
//! - `endpoint`, `conn_table`, `peer_key`, `closed`, `free_list`: the tables.
//! - `state`, `event`, `params`, `link`: the types that callers see.
//! - `paths`, `alternate`, `migration`: alternate paths, LAP and APR.
//! - `second_version`: the class version in which we run beside the kernel's CM.
//! - `sharing`, `inspect`: calls for the broker, and for tests.
//! - [`id`]: IDs, listeners and event channels.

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
