//! IDs and event channels: rdma_cm's model, step by step.
//!
//! No call waits for the network; each step's outcome is an [`Event`] on the ID's channel. An ID
//! [with no channel](crate::Stack::synchronous_id) waits for each outcome instead.
//!
//! | Client | Its event | Server | Its event |
//! |---|---|---|---|
//! | [`Id::resolve_address`] | `AddressResolved` | [`Id::bind`], [`Id::listen`] | `ConnectRequest` |
//! | [`Id::resolve_route`] | `RouteResolved` | [`Id::attach`] | |
//! | [`Id::attach`], [`Id::connect`] | `Established` | [`Id::accept`] | `Established` |
//! | [`Id::disconnect`] | `Disconnected` | [`Id::disconnect`] | `Disconnected`, beforehand |
//!
//! An ID for datagrams takes the same steps up to `connect`, which looks the service up and ends in
//! `ServiceFound`; accepting gives the queue pair's number, and no event follows. [`Id::join`] needs
//! only an address of our own.

mod alternate;
mod channel;
mod events;
mod groups;
mod handshake;
mod id;
mod parameters;
mod queue;
mod rdmacm;
mod resolving;
mod synchronous;

pub use channel::EventChannel;
pub use ibcm_cm_core::id::{IdKey, IdKind, IdOptions, IdState, QpType, Sharing};
#[doc(hidden)]
pub use ibcm_cm_core::{Choices, CountingChoices};
pub use ibcm_cm_core::{Counters, Dropped, Latencies, Rejects};
pub use id::{Event, EventKind, Id};
pub use parameters::Parameters;
pub(crate) use parameters::{MAX_RETRIES, at_most};
pub use rdmacm::Location;
pub(crate) use resolving::check_psn;

pub use crate::runtime::FoundService;
