//! The libibverbs back end, which [`Device::open_verbs`](crate::Device::open_verbs) opens.
//!
//! Destroying an object waits until every event that was *read* for it is acknowledged. Ours
//! are acknowledged as they are read, so no destroy waits.

pub mod abi;
mod attributes;
mod backend;
mod context;
mod errno;
mod library;
mod open;

pub use attributes::{address_from_verbs, masked_attributes, raw_address, raw_attributes};
pub(crate) use context::Verbs;
pub(crate) use errno::cause;
pub use library::leave_fork_init_to_program;
