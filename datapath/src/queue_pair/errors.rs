//! The errors of posting. A post takes ownership of its buffers and tag, so these errors hand them
//! back. Each converts to `Error`, which drops them.

use std::{fmt, io};

use rustix::io::Errno;

use crate::{Buffers, Error};

/// A request that a queue did not take. It will have no completion.
#[derive(thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Refused<T> {
    /// Why the post failed.
    pub error: Error,
    /// Its buffers, untouched.
    pub buffers: Buffers,
    /// Its tag.
    pub tag: T,
}

/// The requests at the end of a batch that the device did not take (from `bad_wr` on). The requests
/// before them are posted.
#[doc(alias = "bad_wr")]
#[derive(thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Unsubmitted<T> {
    /// Why the post failed.
    pub error: Error,
    /// The buffers and tag of each request, in order. They will have no completions.
    pub requests: Vec<(Buffers, T)>,
}

macro_rules! wraps_error {
    ($($name:ident)+) => {$(
        impl<T> From<$name<T>> for Error {
            fn from(refusal: $name<T>) -> Self {
                refusal.error
            }
        }

        impl<T> fmt::Debug for $name<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple(stringify!($name)).field(&self.error).finish_non_exhaustive()
            }
        }
    )+};
}

wraps_error!(Refused Unsubmitted);

/// Explains why the device refused a post to a queue of this depth.
pub(super) fn post_error(cause: io::Error, depth: u32) -> Error {
    match Errno::from_io_error(&cause) {
        Some(Errno::NOMEM) => Error::QueueFull { depth },
        _ => Error::system("post a request", cause),
    }
}
