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
mod datagrams;
mod event;
mod exact;
mod groups;
mod handshake;
mod id;
mod synchronous;

pub use channel::EventChannel;
pub(crate) use channel::{Signal, take_event};
pub use datagrams::FoundService;
pub use event::{Event, EventKind};
pub use exact::Place;
pub(crate) use groups::Memberships;
pub use handshake::Parameters;
pub(crate) use handshake::{MAX_RETRIES, at_most};
pub use ibcm_cm_core::id::{IdKey, IdKind, IdOptions, IdState, QpType, Sharing};
#[doc(hidden)]
pub use ibcm_cm_core::{Choices, CountingChoices};
pub use ibcm_cm_core::{Counters, Dropped, Latencies, Rejects};
pub use id::Id;
