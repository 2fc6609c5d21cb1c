//! The runtime: all of a stack's IDs in one table, and the threads' ways into it.
//!
//! [`state::Core`] is everything under the one lock. A [step](Runtime::step) changes it, and what
//! that causes is done after the lock is given up. The other files are the rules, each as a method
//! of [`Runtime`] that blocking calls, tokio and the C library share.

mod alternate;
mod catch_up;
mod conn_state;
mod datagrams;
mod devices;
mod dispatch;
mod driver;
mod entry;
mod groups;
mod handshake;
mod monitor;
mod pooling;
mod qp_pool;
mod resolve;
mod state;
mod step;
mod teardown;
mod wait;

pub(crate) use conn_state::{Background, ConnState, End, Monitor, NextTurn, Restart};
pub use datagrams::FoundService;
pub(crate) use entry::{Phase, RawEvent, Signal};
pub(crate) use qp_pool::{Lease, QpSettings, ReadyQp};
pub(crate) use step::{ApproveAlternate, Runtime};
pub(crate) use teardown::flush;
