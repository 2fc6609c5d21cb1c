//! A wrapper that shows each of a port's MADs to an observer, for example to record a capture.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::{Envelope, MadPort};

/// Which way a MAD went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From this port.
    Sent,
    /// To this port.
    Received,
}

/// Wraps any port. The observer runs on the stack's own threads, so it must be quick.
pub struct TappedPort<F> {
    inner: Arc<dyn MadPort>,
    observer: F,
}

impl<F: Fn(Direction, &Envelope) + Send + Sync> TappedPort<F> {
    /// Wraps `inner`.
    pub fn new(inner: Arc<dyn MadPort>, observer: F) -> Self {
        Self { inner, observer }
    }
}

impl<F: Fn(Direction, &Envelope) + Send + Sync> MadPort for TappedPort<F> {
    fn send(&self, mad: &Envelope) -> io::Result<()> {
        // The observer comes first, or it could see the response before the request.
        (self.observer)(Direction::Sent, mad);
        self.inner.send(mad)
    }

    fn receive(&self) -> io::Result<Option<Envelope>> {
        let received = self.inner.receive()?;
        if let Some(mad) = &received {
            (self.observer)(Direction::Received, mad);
        }
        Ok(received)
    }
}

impl<F> AsFd for TappedPort<F> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}
