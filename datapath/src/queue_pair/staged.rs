//! The options of a request that is in a batch: its send flags and immediate data.
//!
//! The methods of `Batch` return a `Staged`, which changes the work request in the ring. It borrows
//! the batch, so it cannot outlive the post.

use std::ptr;

use crate::backend::{SendRequest, opcode, send_flag};

/// Only a completion frees a queue's nodes, so a full queue must hold a signalled request. This
/// counts the unsignalled ones in a row, at no cost to a signalled one.
pub(super) struct UnsignalledRun {
    /// The address of the request that would make the latest run longer.
    next: usize,
    /// How many more that run may have.
    left: u32,
    longest: u32,
}

impl UnsignalledRun {
    pub fn new(depth: u32) -> Self {
        Self { next: 0, left: 0, longest: depth / 2 }
    }

    /// Makes sure that this request is signalled, even if the program asks otherwise.
    pub fn end_at(&mut self, request: *const SendRequest) {
        (self.next, self.left) = (request.addr(), 0);
    }

    /// Makes the request unsignalled, unless its run has reached the longest allowed.
    #[inline]
    fn add(&mut self, request: &mut SendRequest) {
        if request.flags & send_flag::SIGNALLED == 0 {
            return;
        }
        let is_in_run = self.next == ptr::from_mut(request).addr();
        if let Some(left) = if is_in_run { self.left } else { self.longest }.checked_sub(1) {
            (self.next, self.left) = (request.next.addr(), left);
            request.flags &= !send_flag::SIGNALLED;
        }
    }
}

/// A send or write (`ibv_send_wr`) in a batch, whose options can still be set.
#[doc(alias = "ibv_send_wr")]
pub struct Staged<'a> {
    pub(super) request: &'a mut SendRequest,
    pub(super) run: &'a mut UnsignalledRun,
}

/// A request in a batch that cannot carry immediate data, whose other options can still be set.
pub struct StagedPlain<'a>(pub(super) Staged<'a>);

impl<'a> Staged<'a> {
    /// Asks the device for no completion of its own: the request is reported when a later one
    /// completes. After a run of unsignalled requests of half the queue's depth, the next one is
    /// signalled anyway.
    #[doc(alias("IBV_SEND_SIGNALED", "unsignaled"))]
    #[inline]
    pub fn unsignalled(self) -> Self {
        self.run.add(self.request);
        self
    }

    /// Holds the request back until every earlier read and atomic operation has completed.
    #[doc(alias = "IBV_SEND_FENCE")]
    #[inline]
    pub fn fence(self) -> Self {
        self.request.flags |= send_flag::FENCE;
        self
    }

    /// Carries `value` to the peer's completion. A write then uses up one of the peer's receives.
    #[doc(alias("imm_data", "IBV_WR_SEND_WITH_IMM", "IBV_WR_RDMA_WRITE_WITH_IMM"))]
    #[inline]
    pub fn immediate(self, value: u32) -> Self {
        self.request.immediate_or_key = value.to_be();
        self.request.opcode = match self.request.opcode {
            opcode::SEND => opcode::SEND_WITH_IMMEDIATE,
            opcode::WRITE => opcode::WRITE_WITH_IMMEDIATE,
            with_immediate => with_immediate,
        };
        self
    }

    /// Wakes a peer that has asked to be notified of solicited messages only.
    #[doc(alias = "IBV_SEND_SOLICITED")]
    #[inline]
    pub fn solicited(self) -> Self {
        self.request.flags |= send_flag::SOLICITED;
        self
    }

    /// Makes a send one that invalidates the peer's key.
    #[inline]
    pub(super) fn invalidating(self, key: u32) -> StagedPlain<'a> {
        (self.request.opcode, self.request.immediate_or_key) = (opcode::SEND_WITH_INVALIDATE, key);
        StagedPlain(self)
    }
}

impl StagedPlain<'_> {
    /// Asks the device for no completion of its own, as [`Staged::unsignalled`] does.
    #[inline]
    pub fn unsignalled(self) -> Self {
        Self(self.0.unsignalled())
    }

    /// Holds the request back until every earlier read and atomic operation has completed.
    #[inline]
    pub fn fence(self) -> Self {
        Self(self.0.fence())
    }
}
