//! Multicast groups: their GIDs, and one InfiniBand port's memberships at the subnet administrator
//! (SA).
//!
//! It does no I/O and reads no clock. Joins, leaves, answers and the time go into [`Memberships`].
//! After each, drain [`Memberships::poll_call`] and [`Memberships::poll_event`], and call
//! [`Memberships::handle_timers`] when [`Memberships::next_deadline`] comes.
//!
//! # Modules
//!
//! - `memberships`, `group`, `events`, `error`: the interface.
//! - `mgid`: from an address to an MGID, on InfiniBand and on RoCE.
//! - `membership`, `partition`, `schedule`: the state of a group, of a partition, and the timers.
//! - `reconcile`, `requests`: which join or leave to send next, and its record.
//! - `responses`: what the SA's answers do.
//! - `broadcast`: the lookup of the IPoIB broadcast group, which comes before any join.
//!
//! Functions named `cma_*` are in Linux's `drivers/infiniband/core/cma.c`.

#![forbid(unsafe_code)]

mod broadcast;
mod error;
mod events;
mod group;
mod membership;
mod memberships;
mod mgid;
mod partition;
mod reconcile;
mod requests;
mod responses;
mod schedule;

pub use error::GroupError;
pub use events::Event;
pub use group::{Group, GroupAddress, Join};
pub use memberships::Memberships;
pub use mgid::{infiniband_mgid, roce_mgid};
pub use schedule::CallId;
