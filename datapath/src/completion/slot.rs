//! A request that the device may be working on, and the completion that it becomes.

use std::sync::Arc;

use ibcm_mad::Qpn;

use super::{Completion, Kind, WcStatus};
use crate::backend::{WorkCompletion, completion_flag, wc_opcode};
use crate::lending::{LoanId, WindowGuard};
use crate::{AddressHandle, Buffers};

pub(crate) struct Slot<T> {
    /// `None` for a request of our own, whose end is not reported.
    pub tag: Option<T>,
    pub buffers: Buffers,
    pub kind: Kind,
    pub length: u32,
    pub resource: Resource,
}

/// What a bind or an invalidation acts on, or where a datagram goes.
pub(crate) enum Resource {
    Nothing,
    Loan(LoanId),
    Window(Arc<WindowGuard>),
    Address(#[expect(dead_code, reason = "held only to be dropped")] AddressHandle),
}

/// What came with a receive's bytes.
#[derive(Default)]
pub(crate) struct ReceiveInfo {
    immediate: Option<u32>,
    invalidated: Option<u32>,
}

impl<T> Slot<T> {
    #[inline]
    pub fn new(tag: Option<T>, kind: Kind, buffers: Buffers, length: u32) -> Self {
        Self { tag, buffers, kind, length, resource: Resource::Nothing }
    }

    /// What was posted, for a request that the device has not taken.
    pub fn into_parts(self) -> Option<(Buffers, T)> {
        Some((self.buffers, self.tag?))
    }

    /// Whether its success is reported, and ends nothing else.
    #[inline]
    pub fn is_plain(&self) -> bool {
        self.tag.is_some() && matches!(self.resource, Resource::Nothing)
    }

    /// Makes the completion of a success. `work` is read only for a receive, and is then its own.
    #[inline]
    pub fn succeed(mut self, qpn: Qpn, work: &WorkCompletion) -> Option<Completion<T>> {
        let info = self.record_receive(work);
        self.into_completion(qpn, info)
    }

    /// The first half of `succeed`, which can be done in place: a receive takes what it brought.
    #[inline]
    pub fn record_receive(&mut self, work: &WorkCompletion) -> ReceiveInfo {
        if self.kind != Kind::Receive {
            return ReceiveInfo::default();
        }
        self.length = work.length;
        let mut left = work.length;
        if work.opcode == wc_opcode::RECEIVE_OF_WRITE {
            (self.kind, left) = (Kind::ReceiveOfWrite, 0);
        }
        for buffer in self.buffers.iter_mut() {
            left = buffer.set_received(left);
        }
        let value_if = |flag| (work.flags & flag != 0).then_some(work.immediate_or_key);
        ReceiveInfo {
            immediate: value_if(completion_flag::IMMEDIATE).map(u32::from_be),
            invalidated: value_if(completion_flag::INVALIDATED),
        }
    }

    /// The second half of `succeed`, which moves the buffers once.
    #[inline(always)]
    pub fn into_completion(self, qpn: Qpn, info: ReceiveInfo) -> Option<Completion<T>> {
        let Self { tag, buffers, kind, length, .. } = self;
        let (ReceiveInfo { immediate, invalidated }, length) = (info, length as usize);
        let (tag, status, sender) = (tag?, Ok(()), None);
        Some(Completion { tag, status, kind, qpn, length, immediate, invalidated, buffers, sender })
    }

    #[cold]
    pub fn fail(mut self, qpn: Qpn, failure: WcStatus) -> Option<Completion<T>> {
        if self.kind == Kind::Receive {
            for buffer in self.buffers.iter_mut() {
                buffer.set_failed();
            }
        }
        Some(Completion::new(self.tag?, self.kind, qpn, self.buffers, Err(failure)))
    }
}
