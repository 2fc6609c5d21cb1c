//! The runtime: all of a stack's IDs in one table, and the threads' ways into it.
//!
//! [`state::Core`] is everything under the one lock. A [step](Runtime::step) changes it, and what
//! that causes is done after the lock is given up. The other files are the rules, each as a method
//! of [`Runtime`] that blocking calls, tokio and the C library share.
//!
//! - `step`, `state`, `entry` and `dispatch` are the lock, what it guards, and who gets an event.
//! - `driver` reads the ports and fires the timers, and `wait` blocks a thread or parks a task.
//! - `resolve`, `handshake` and `teardown` take an ID from its address to RTS and to its end.
//! - `conn_state`, `monitor` and `catch_up` look after an open connection.
//! - `qp_pool` and `pooling` keep queue pairs ready for later connections.
//! - `alternate`, `datagrams`, `groups` and `devices` handle alternate paths, UD, multicast and the
//!   loss of a device.
//!
//! The CM protocol itself, with its messages and resends, is in the crate `ibcm_cm_core`.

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
