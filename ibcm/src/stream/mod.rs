//! A byte stream over a connection: the one part of ibcm with a framing of its own.
//!
//! `greeting` is the handshake. `flow` is the protocol, helped by `receiving`, `memory` and
//! `sizes`. It never waits, so both `blocking` and `tokio::Stream` are built on it.

mod blocking;
mod flow;
mod greeting;
mod halves;
mod memory;
mod receiving;
mod sizes;

use std::time::Duration;

pub use blocking::Stream;
pub(crate) use flow::Flow;
#[cfg(feature = "tokio")]
pub(crate) use greeting::{after_greeting, client_options, prepare, require_greeting};
pub use halves::{OwnedReadHalf, OwnedWriteHalf};

use crate::{Address, Error, ErrorKind};

/// How long a drop waits for what was written to reach the peer's device.
pub(crate) const LINGER: Duration = Duration::from_secs(5);

/// Names the step in the error of a read or write. If the connection was closed, the error says
/// that this came before the stream's end of file.
pub(crate) fn cut_short(error: Error, step: &'static str, peer: Address) -> Error {
    let early = "the connection was closed before the stream's end";
    let is_early = error.kind() == ErrorKind::Closed;
    if is_early { Error::new(ErrorKind::Closed, early) } else { error }.during(step, peer)
}

/// The error of a close that has given up, and so has aborted the stream.
pub(crate) fn lingered_in_vain() -> Error {
    Error::new(ErrorKind::TimedOut, "the peer has not taken the stream's end in time")
}
