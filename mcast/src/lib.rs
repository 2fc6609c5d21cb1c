//! Multicast groups: their GIDs, and one InfiniBand port's memberships at the subnet administrator
//! (SA).
//!
//! It does no I/O and reads no clock. Joins, leaves, answers and the time go into [`Memberships`].
//! After each, drain [`Memberships::poll_call`] and [`Memberships::poll_event`], and call
//! [`Memberships::handle_timers`] when [`Memberships::next_deadline`] comes.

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
