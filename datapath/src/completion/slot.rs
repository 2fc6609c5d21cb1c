//! What a request owns while the device may be working on it, and the completion that it becomes.
//!
//! A queue pair stores a `Posted` in its ring for each request, and the completion queue takes it
//! out.

use std::sync::Arc;

use ibcm_mad::Qpn;

use super::{Completion, Kind, WcStatus};
use crate::backend::{WorkCompletion, wc_opcode};
use crate::engine::Prebuilt;
use crate::lending::{LoanId, WindowGuard};
use crate::lock_free::Ring;
use crate::{AddressHandle, Buffer, Buffers, Frozen};

/// The ring of one side of a queue pair.
pub(crate) type PostedRing<T> = Ring<Prebuilt, Posted<T>>;

/// What a request owns while it is in a ring.
#[repr(u8)]
pub(crate) enum Posted<T> {
    /// A request with one buffer and nothing else. It is kept small, so that the fast paths touch
    /// few bytes of the node.
    Plain {
        kind: Kind,
        buffer: Buffer,
        tag: T,
    },
    Other(Slot<T>),
}

impl<T> Posted<T> {
    #[inline]
    pub fn into_slot(self) -> Slot<T> {
        match self {
            Self::Plain { tag, buffer, kind } => {
                let length = buffer.len() as u32;
                Slot::new(Some(tag), kind, buffer.into(), length)
            }
            Self::Other(slot) => slot,
        }
    }
}

/// Any request, with all that it can own.
pub(crate) struct Slot<T> {
    /// `None` for a request of our own, whose end is not reported.
    pub tag: Option<T>,
    pub buffers: Buffers,
    pub kind: Kind,
    pub length: u32,
    pub resource: Resource,
}

/// What a bind or an invalidation acts on, where a datagram goes, or what a send shares.
pub(crate) enum Resource {
    Nothing,
    Loan(LoanId),
    Window(Arc<WindowGuard>),
    Address(#[expect(dead_code, reason = "held only to be dropped")] AddressHandle),
    Frozen(#[expect(dead_code, reason = "held only to be dropped")] Frozen),
}

impl<T> Slot<T> {
    #[inline]
    pub fn new(tag: Option<T>, kind: Kind, buffers: Buffers, length: u32) -> Self {
        Self { tag, buffers, kind, length, resource: Resource::Nothing }
    }

    /// The buffers and tag of a request that the device has not taken, or `None` for a request of
    /// our own.
    pub fn into_parts(self) -> Option<(Buffers, T)> {
        Some((self.buffers, self.tag?))
    }

    /// Makes the completion of a success. `work` is read only for a receive, and is then its own.
    #[inline]
    pub fn succeed(self, qpn: Qpn, work: &WorkCompletion) -> Option<Completion<T>> {
        let Self { tag, mut buffers, kind, length, .. } = self;
        if kind != Kind::Receive {
            return Some(Completion::new(tag?, kind, qpn, buffers, Ok(length)));
        }
        buffers.all_mut().iter_mut().fold(placed(work), |left, buffer| buffer.set_received(left));
        Some(Completion::of_receive(tag?, qpn, buffers, work))
    }

    #[cold]
    pub fn fail(mut self, qpn: Qpn, failure: WcStatus) -> Option<Completion<T>> {
        if self.kind == Kind::Receive {
            for buffer in self.buffers.all_mut().iter_mut() {
                buffer.set_failed();
            }
        }
        Some(Completion::new(self.tag?, self.kind, qpn, self.buffers, Err(failure)))
    }
}

/// How many bytes a receive has put in its buffers.
#[inline(always)]
pub(super) fn placed(work: &WorkCompletion) -> u32 {
    if work.opcode == wc_opcode::RECEIVE_OF_WRITE { 0 } else { work.length }
}
