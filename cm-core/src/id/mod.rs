//! The rules of rdma_cm: the states of an ID, which listener gets a request, and the order of
//! events.
//!
//! A [`Manager`] does no I/O and reads no clock. Its owner asks the host for ports, addresses and
//! paths, and passes the answers in. After each call, drain [`Manager::poll_transmit`],
//! [`Manager::poll_changed_channel`] and [`Manager::poll_changed_id`].
//!
//! # Modules
//!
//! - `manager`, `state`, `table`: the manager, one ID, and the table of IDs.
//! - `resolving`: bind, resolve the address, resolve the route.
//! - `listening`: which listener gets a request, and its backlog.
//! - `handshake`: connect, accept, reject and disconnect. `lookups` does the same for datagrams.
//! - `event`, `channels`: events, and their order.
//! - `address`, `facts`, `scoped`: addresses, and the host's answers.
//! - `alternate`, `groups`, `changes`, `sharing`: alternate paths, multicast, removed devices and
//!   the broker.

mod address;
mod alternate;
mod changes;
mod channels;
mod event;
mod facts;
mod groups;
mod handshake;
mod listening;
mod lookups;
mod manager;
mod resolving;
mod scoped;
mod sharing;
mod state;
mod table;

pub use address::{Address, IbAddress, Service};
pub use event::{ConnParams, Event, Rejection};
pub use facts::{Arrival, Binding, FoundPaths, PathQuery, Resolution, Sharing};
pub use handshake::request_private_data;
pub use manager::Manager;
pub use state::{CallError, IdKind, IdOptions, IdState, QpType};
pub use table::{ChannelKey, IdKey};
