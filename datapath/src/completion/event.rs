//! Events that a completion queue gets from its queue pairs, and not from the device.
//!
//! Any thread may send one. The thread that polls acts on it in `CompletionQueue::process_event`,
//! so only that thread ever changes the completion queue's tables.

use std::io;
use std::sync::{Arc, Weak};

use crossbeam_queue::SegQueue;
use ibcm_mad::Qpn;

use super::Bell;
use crate::lending::LoanId;

/// The end of the connection of one of a completion queue's queue pairs.
#[derive(Debug)]
#[non_exhaustive]
pub struct ConnectionEnd {
    /// The queue pair's number. No other has it for as long as that one lives.
    pub qpn: Qpn,
    /// The failure that ended it, or `None` if either end closed it. `ibcm::Error::from` gives its
    /// details.
    pub cause: Option<io::Error>,
}

/// An event for a completion queue, which acts on it once it has polled every completion that came
/// before. Each `usize` is the index of a queue pair or shared receive queue in that completion
/// queue.
pub(crate) enum QueueEvent {
    /// A queue pair was dropped with requests outstanding. Destroying it may erase their
    /// completions, so this keeps it alive until they are polled.
    Abandoned(Arc<dyn Send + Sync>),
    /// The queue pair's connection has ended, by this failure if any.
    Ended(usize, Option<io::Error>),
    /// The queue pair is in ERR, so no peer reaches its loans.
    Flushed(usize),
    /// A loan that has a region of its own is to end.
    Revoked(usize, LoanId),
    /// The queue pair is gone: the device is done with every buffer.
    Destroyed(usize),
    /// The shared receive queue is gone: the device is done with every buffer.
    SharedDestroyed(usize),
}

/// A queue's way to reach its completion queue, which may be gone.
#[derive(Clone)]
pub(crate) struct EventSender {
    pub events: Weak<SegQueue<QueueEvent>>,
    pub bell: Bell,
}

impl EventSender {
    pub fn send(&self, event: QueueEvent) {
        // In a child of `fork`, a push may wait for a thread that is gone.
        let is_own = !self.bell.device().generation().is_inherited();
        if let Some(events) = self.events.upgrade().filter(|_| is_own) {
            events.push(event);
            self.bell.monitor().announce();
            self.bell.ring();
        }
    }
}
