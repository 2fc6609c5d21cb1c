//! Safe RDMA buffers and queues, over libibverbs or a device in software.
//!
//! Users have this crate as `ibcm::datapath`, whose page gives the rules and an example. It knows
//! nothing of the CM protocol: the crate `ibcm` connects a queue pair through its [`QpControl`].
//!
//! The modules, from the API down:
//!
//! - `device`, `pd` and `address`: devices, protection domains and address handles.
//! - `memory`: memory regions, pools and buffers.
//! - `lending`: memory windows, and buffers that are lent to the peer.
//! - `queue_pair`: creating queue pairs, changing their state, and posting.
//! - `completion`: completion queues, polling and waiting.
//! - `engine` and `lock_free`: the rings of work requests that posting and polling share.
//! - `owned`: destroys a device's objects in the right order.
//! - `backend`: the trait that a device implements. `verbs` implements it over libibverbs,
//!   `inherited` for a child of `fork`, and the crate `ibcm-softroce` in software.

mod address;
// The hidden modules are for ibcm's own crates, and may change.
#[doc(hidden)]
pub mod backend;
mod cold;
mod completion;
mod device;
mod engine;
mod error;
mod inherited;
mod lending;
mod lock_free;
mod memory;
mod owned;
mod pd;
mod queue_pair;
#[cfg(test)]
mod tests;
#[doc(hidden)]
pub mod verbs;

/// Holds the doctests which show that misuse does not compile.
#[cfg(doctest)]
#[doc = include_str!("misuse.md")]
struct Misuse;

pub use address::{AddressCache, AddressHandle, Destination};
pub use backend::{AsyncEvent, Limits};
pub use completion::{
    Bell, Completion, CompletionQueue, Completions, ConnectionEnd, HEADER_ROOM, Kind, Sender,
    SenderRoute, Sign, Wake, WcStatus,
};
pub use device::Device;
pub use error::{Error, Result};
pub use ibcm_mad::Access;
pub use lending::{Loan, Window};
pub use memory::{
    Buffer, Buffers, DmabufBuffer, DmabufPool, Exposed, Frozen, IntoBuffers, MAX_MESSAGE,
    MAX_SEGMENTS, Memory, Pool, Remote,
};
pub use pd::Domain;
pub use queue_pair::{
    Attachment, Batch, DatagramQueuePair, Deposit, Draft, FixedQueuePair, InUse, Keepalive,
    Operation, PooledQp, Poster, QpControl, QpTemplate, QueuePair, QueueSizes, ReceiveBatch,
    Refused, SharedReceiveQueue, Staged, StagedPlain, UnlinkedQp, Unsubmitted,
};
