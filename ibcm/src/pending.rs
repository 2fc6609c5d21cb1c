//! The step between making the queues and the handshake, in which a program posts its first
//! receives. `route` adds `connect` to `Pending`, and `listener` adds `accept`.

use ibcm_datapath::{Buffers, QueuePair, Refused};

use crate::Queues;

/// A connection whose queue pair exists and takes receives, but of which the peer knows nothing
/// yet.
///
/// `Side` is a [`Route`](crate::Route) or a [`Request`](crate::Request), and `Q` is what the
/// [`Connection`](crate::Connection) will have.
///
/// [`Queues`] has an example.
#[derive(Debug)]
#[must_use = "nothing is sent until it connects or accepts"]
pub struct Pending<Side, Q> {
    pub(crate) side: Side,
    pub(crate) queues: Q,
}

impl<Side, Q> Pending<Side, Q> {
    pub(crate) fn new(side: Side, queues: Q) -> Self {
        Self { side, queues }
    }

    /// The route or request that it was made from.
    pub fn side(&self) -> &Side {
        &self.side
    }
}

impl<Side, T> Pending<Side, Queues<T>> {
    /// The queue pair, for all else that it can do.
    pub fn queue_pair(&mut self) -> &mut QueuePair<T> {
        &mut self.queues.queue_pair
    }

    /// Posts a receive, so that the peer's first message finds one.
    ///
    /// If the queue is full or a buffer is of another domain, [`Refused`] gives the buffers back.
    #[doc(alias = "ibv_post_recv")]
    pub fn post_recv(&mut self, buffers: impl Into<Buffers>, tag: T) -> Result<(), Refused<T>> {
        self.queues.queue_pair.post_recv(buffers, tag)
    }
}
