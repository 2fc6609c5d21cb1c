//! A request that the device may be working on, and the completion that it becomes.

use std::sync::Arc;

use ibcm_mad::Qpn;

use super::{Completion, Kind, WcStatus};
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

/// What came with a receive's bytes.
#[derive(Default)]
pub(crate) struct Carried {
    immediate: Option<u32>,
    invalidated: Option<u32>,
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

    /// Whether its success is reported, and ends nothing else.
    #[inline]
    pub fn is_plain(&self) -> bool {
        self.tag.is_some() && matches!(self.concerns, Concerns::Nothing)
    }

    /// `work` is its own completion if it is a receive.
    #[inline]
    pub fn succeed(mut self, qpn: Qpn, work: &WorkCompletion) -> Option<Completion<T>> {
        let carried = self.absorb(work);
        self.report(qpn, carried)
    }

    /// The first half of `succeed`, which can be done in place: a receive takes what it brought.
    #[inline]
    pub fn absorb(&mut self, work: &WorkCompletion) -> Carried {
        if self.kind != Kind::Receive {
            return Carried::default();
        }
        self.length = work.length;
        let mut left = work.length;
        if work.opcode == completed::RECEIVE_OF_WRITE {
            (self.kind, left) = (Kind::ReceiveOfWrite, 0);
        }
        self.buffers.iter_mut().for_each(|buffer| left = buffer.absorb(left));
        let carried = |flag| (work.flags & flag != 0).then_some(work.immediate_or_key);
        Carried {
            immediate: carried(completion_flag::IMMEDIATE).map(u32::from_be),
            invalidated: carried(completion_flag::INVALIDATED),
        }
    }

    /// The second half, which moves the buffers once.
    #[inline(always)]
    pub fn report(self, qpn: Qpn, carried: Carried) -> Option<Completion<T>> {
        let Self { tag, buffers, kind, length, .. } = self;
        let (Carried { immediate, invalidated }, length) = (carried, length as usize);
        let (tag, status, sender) = (tag?, Ok(()), None);
        Some(Completion { tag, status, kind, qpn, length, immediate, invalidated, buffers, sender })
    }

    #[cold]
    pub fn fail(mut self, qpn: Qpn, failure: WcStatus) -> Option<Completion<T>> {
        if self.kind == Kind::Receive {
            self.buffers.iter_mut().for_each(|buffer| _ = buffer.absorb(0));
        }
        Some(Completion::new(self.tag?, self.kind, qpn, self.buffers, Err(failure)))
    }
}
