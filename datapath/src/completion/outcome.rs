//! What became of one request.

use std::collections::VecDeque;

use ibcm_mad::Qpn;

use super::WcStatus;
use crate::backend::{WorkCompletion, completion_flag, wc_opcode};
use crate::{Buffer, Buffers, Sender};

/// Completions that we make ourselves, with no work completion from the device.
pub(crate) type Synthetic<T> = VecDeque<Completion<T>>;

/// The work completion (`ibv_wc`) of one request. Every request that a queue took has exactly one.
#[derive(Debug)]
#[non_exhaustive]
#[doc(alias("ibv_wc", "wc"))]
pub struct Completion<T> {
    /// The tag that it was posted with.
    #[doc(alias = "wr_id")]
    pub tag: T,
    /// Whether it worked. After a failure an RC queue pair is in ERR, and flushes the rest.
    pub status: Result<(), WcStatus>,
    /// What it was.
    pub kind: Kind,
    /// The queue pair that it was posted to.
    pub qpn: Qpn,
    /// The bytes that it moved; 0 after a failure.
    #[doc(alias = "byte_len")]
    pub length: usize,
    /// The immediate data that a receive brought, in host order.
    #[doc(alias = "imm_data")]
    pub immediate: Option<u32>,
    /// The key of ours that a receive's message invalidated.
    pub invalidated: Option<u32>,
    /// Its buffers, whatever the status. A receive's are cut to the bytes that came.
    pub buffers: Buffers,
    pub(super) sender: Option<Sender>,
}

impl<T> Completion<T> {
    #[inline(always)]
    pub(crate) fn new(
        tag: T,
        kind: Kind,
        qpn: Qpn,
        buffers: Buffers,
        outcome: Result<u32, WcStatus>,
    ) -> Self {
        let (status, length) = (outcome.map(drop), outcome.unwrap_or(0) as usize);
        Self {
            tag,
            status,
            kind,
            qpn,
            length,
            immediate: None,
            invalidated: None,
            buffers,
            sender: None,
        }
    }

    /// The success of a receive, whose buffers are cut to what came.
    #[inline(always)]
    pub(super) fn of_receive(tag: T, qpn: Qpn, buffers: Buffers, work: &WorkCompletion) -> Self {
        let is_write = work.opcode == wc_opcode::RECEIVE_OF_WRITE;
        let kind = if is_write { Kind::ReceiveOfWrite } else { Kind::Receive };
        let value_if = |flag| (work.flags & flag != 0).then_some(work.immediate_or_key);
        // mlx4 leaves the flags of an earlier completion beside that of an invalidation.
        let invalidated = value_if(completion_flag::INVALIDATED);
        let immediate = value_if(completion_flag::IMMEDIATE).filter(|_| invalidated.is_none());
        Self {
            immediate: immediate.map(u32::from_be),
            invalidated,
            ..Self::new(tag, kind, qpn, buffers, Ok(work.length))
        }
    }

    /// Who sent the datagram that a receive brought. Its buffers and its length still include
    /// the [`HEADER_ROOM`](crate::HEADER_ROOM).
    pub fn sender(&self) -> Option<Sender> {
        self.sender
    }

    /// What an atomic operation found, before it changed anything.
    pub fn fetched(&self) -> Option<u64> {
        let bytes =
            self.buffers.first().filter(|_| self.kind == Kind::Atomic && self.status.is_ok());
        Some(u64::from_ne_bytes(*bytes?.first_chunk()?))
    }

    /// Takes out the last buffer, which for most requests is the only one.
    #[inline(always)]
    pub fn take_buffer(&mut self) -> Option<Buffer> {
        self.buffers.pop()
    }
}

/// What a request was (`ibv_wc_opcode`).
#[doc(alias = "ibv_wc_opcode")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// A send.
    Send,
    /// An RDMA write.
    Write,
    /// An RDMA read.
    Read,
    /// A receive.
    Receive,
    /// A receive that a peer's write with immediate data used up. Its buffers come back empty,
    /// and the length is that of the write.
    ReceiveOfWrite,
    /// A fetch-and-add, or a compare-and-swap.
    Atomic,
    /// A loan, whose key is now invalid.
    /// Its length is that of the buffer, whatever the peer did.
    Loan,
    /// The binding of a window.
    Bind,
    /// The invalidation of a window.
    Invalidate,
}

impl Kind {
    /// Whether the request was posted to the receive queue.
    pub fn is_receive(self) -> bool {
        matches!(self, Self::Receive | Self::ReceiveOfWrite)
    }
}
