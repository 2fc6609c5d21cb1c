//! Events that a completion queue gets from its queues, and not from the device.

use std::sync::{Arc, Weak};

use crossbeam_queue::SegQueue;

use super::Bell;
use crate::lending::LoanId;

/// The completion queue acts on it once it has polled every completion that came before.
/// A number is the index of the queue pair or shared receive queue there.
pub(crate) enum QueueEvent {
    /// A queue pair was dropped with requests outstanding. Destroying it may erase their
    /// completions, so this keeps it alive until they are polled.
    Abandoned(#[expect(dead_code, reason = "held only to be dropped")] Arc<dyn Send + Sync>),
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
            self.bell.ring();
        }
    }
}
