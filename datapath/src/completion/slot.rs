//! A request that the device may be working on, and the completion that it becomes.

use std::sync::Arc;

use ibcm_mad::Qpn;

use super::{Completion, Failure, Kind};
use crate::lending::{Ticket, WindowGuard};
use crate::seam::{WorkCompletion, completed, completion_flag};
use crate::{AddressHandle, Buffers};

pub(crate) struct Slot<T> {
    /// `None` for a request of our own, whose end is not reported.
    pub tag: Option<T>,
    pub buffers: Buffers,
    pub kind: Kind,
    pub length: u32,
    pub concerns: Concerns,
}

/// What a bind or an invalidation acts on, or where a datagram goes.
pub(crate) enum Concerns {
    Nothing,
    Loan(Ticket),
    Window(Arc<WindowGuard>),
    Address(#[expect(dead_code, reason = "held only to be dropped")] AddressHandle),
}

impl<T> Slot<T> {
    #[inline]
    pub fn new(tag: Option<T>, kind: Kind, buffers: Buffers, length: u32) -> Self {
        Self { tag, buffers, kind, length, concerns: Concerns::Nothing }
    }

    /// What was posted, for a request that the device has not taken.
    pub fn open(self) -> Option<(Buffers, T)> {
        Some((self.buffers, self.tag?))
    }

    /// `work` is its own completion if it is a receive.
    #[inline]
    pub fn succeed(self, qpn: Qpn, work: &WorkCompletion) -> Option<Completion<T>> {
        let mut done = Completion::new(self.tag?, self.kind, qpn, self.buffers, Ok(self.length));
        if done.kind == Kind::Receive {
            done.length = work.length as usize;
            let mut left = work.length;
            if work.opcode == completed::RECEIVE_OF_WRITE {
                (done.kind, left) = (Kind::ReceiveOfWrite, 0);
            }
            done.buffers.iter_mut().for_each(|buffer| left = buffer.absorb(left));
            let carried = |flag| (work.flags & flag != 0).then_some(work.immediate_or_key);
            done.immediate = carried(completion_flag::IMMEDIATE).map(u32::from_be);
            done.invalidated = carried(completion_flag::INVALIDATED);
        }
        Some(done)
    }

    #[cold]
    pub fn fail(mut self, qpn: Qpn, failure: Failure) -> Option<Completion<T>> {
        if self.kind == Kind::Receive {
            self.buffers.iter_mut().for_each(|buffer| _ = buffer.absorb(0));
        }
        Some(Completion::new(self.tag?, self.kind, qpn, self.buffers, Err(failure)))
    }
}
