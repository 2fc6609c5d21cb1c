//! A byte stream over a connection: the one part of ibcm with a framing of its own.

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

/// Words an error for a reader or writer, to whom an end of the connection is no orderly one.
pub(crate) fn cut_short(error: Error, step: &'static str, peer: Address) -> Error {
    let early = "the connection was closed before the stream's end";
    let is_early = error.kind() == ErrorKind::Closed;
    if is_early { Error::new(ErrorKind::Closed, early) } else { error }.during(step, peer)
}

/// The error of a close that has given up, and so has aborted the stream.
pub(crate) fn lingered_in_vain() -> Error {
    Error::new(ErrorKind::TimedOut, "the peer has not taken the stream's end in time")
}
