//! Reads captures of MADs, and says what happened in them.

#![forbid(unsafe_code)]

mod captured;
mod read;

pub use captured::{Captured, Endpoint};
pub use read::{Error, Reader, Warning};
