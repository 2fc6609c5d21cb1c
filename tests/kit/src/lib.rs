//! What the tests of several crates share. Its functions panic where a test should fail.

pub mod allocator;
pub mod erf;
#[cfg(feature = "manual")]
pub mod manual;
pub mod recordings;
#[cfg(feature = "replay")]
pub mod replay;
#[cfg(feature = "replay")]
pub mod tunnels;
