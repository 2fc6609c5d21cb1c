//! What a completion queue learns from its queues, and not from the device.

use std::sync::Weak;

use crossbeam_queue::SegQueue;

use super::Bell;
use crate::QpControl;
use crate::lending::Ticket;

/// The completion queue acts on it once it has polled every completion that came before.
/// A number is the index of a route.
pub(crate) enum Notice {
    /// Its owner left requests behind. Destroying it may erase their completions, so this keeps
    /// it alive until they are polled.
    Abandoned(#[expect(dead_code, reason = "held only to be dropped")] QpControl),
    /// The queue pair is in ERR, so no peer reaches its loans.
    Flushed(usize),
    /// A loan that has a region of its own is to end.
    Revoked(usize, Ticket),
    /// The queue pair is gone: the device is done with every buffer.
    Destroyed(usize),
    /// Likewise for a shared receive queue.
    SharedDestroyed(usize),
}

/// A queue's way to reach its completion queue, which may be gone.
#[derive(Clone)]
pub(crate) struct Mailbox {
    pub notices: Weak<SegQueue<Notice>>,
    pub bell: Bell,
}

impl Mailbox {
    pub fn send(&self, notice: Notice) {
        if let Some(notices) = self.notices.upgrade() {
            notices.push(notice);
            self.bell.ring();
        }
    }
}
