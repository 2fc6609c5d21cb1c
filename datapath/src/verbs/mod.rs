//! The libibverbs back end, which [`Device::open_verbs`](crate::Device::open_verbs) opens.
//!
//! `library` loads libibverbs, and `abi` declares its structures. `open` and `context` open a
//! device, and `backend` implements the back end's trait for it, with `attributes` and `errno` to
//! translate.
//!
//! libibverbs makes a destroy wait until every event that was read for the object is acknowledged.
//! This back end acknowledges each event as it reads it, so no destroy waits.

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
