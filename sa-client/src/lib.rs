//! The client of InfiniBand's subnet administrator (SA). One SA serves a whole fabric, so the
//! client caches paths, merges identical queries and limits how many are in flight.
//!
//! It does no I/O and reads no clock. MADs, calls and the time go into an [`SaClient`]. After each,
//! drain [`SaClient::poll_transmit`], [`SaClient::poll_answer`] and [`SaClient::poll_event`], and
//! call [`SaClient::handle_timers`] when [`SaClient::next_deadline`] comes.
//!
//! # Modules
//!
//! - `client`, `calls`, `settings`, `error`: the interface.
//! - `query`, `requests`: a query's state, and the MADs that ask it.
//! - `send`: the queue, resends and deadlines.
//! - `receive`: responses, redirects and a busy SA.
//! - `path_cache`, `notices`: cached paths, and the traps that invalidate them.

#![forbid(unsafe_code)]

mod calls;
mod client;
mod error;
mod notices;
mod path_cache;
mod query;
mod receive;
mod requests;
mod send;
mod settings;

pub use calls::{Answer, Class, Event, MemberCall, MemberMethod, PathQuery};
pub use client::{Counters, SaClient};
pub use error::SaError;
pub use settings::Settings;
