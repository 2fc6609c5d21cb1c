//! Helpers for the tests of several crates. They panic where a test should fail.
//! - `allocator` counts allocations.
//! - `erf` reads captures of InfiniBand hardware, and `recordings` those in `tests/traces`.
//! - `manual`, with the feature of that name, reads the manual's pages for the tests that check
//!   them.
//! - `replay` and `tunnels`, with the feature `replay`, replay, corrupt and encapsulate captures.

pub mod allocator;
pub mod erf;
#[cfg(feature = "manual")]
pub mod manual;
pub mod recordings;
#[cfg(feature = "replay")]
pub mod replay;
#[cfg(feature = "replay")]
pub mod tunnels;
