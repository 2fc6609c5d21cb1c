//! What the program gets for each request: a `Completion`, which joins the device's work completion
//! to the tag and buffers that the request was posted with.

use std::collections::VecDeque;

use ibcm_mad::Qpn;

use super::WcStatus;
use crate::backend::{WorkCompletion, completion_flag, wc_opcode};
use crate::{Buffer, Buffers, Sender};

/// Completions that we make ourselves, with no work completion from the device.
pub(crate) type Synthetic<T> = VecDeque<Completion<T>>;

/// The work completion (`ibv_wc`) of one request. Every request that a queue took has exactly one.
///
/// ```
/// # use ibcm_datapath::*;
/// # fn run(mut done: Completion<u32>) {
/// match done.status {
///     Ok(()) if done.kind.is_receive() => println!("received {:?}", done.take_buffer()),
///     Ok(()) => println!("request {} moved {} bytes", done.tag, done.length),
///     Err(status) => println!("request {} failed: {status}", done.tag),
/// }
/// # }
/// ```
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
    #[doc(alias = "qp_num")]
    pub qpn: Qpn,
    /// The bytes that it moved; 0 after a failure.
    #[doc(alias = "byte_len")]
    pub length: usize,
    /// The immediate data that a receive brought, in host order.
    #[doc(alias = "imm_data")]
    pub immediate: Option<u32>,
    /// The key of ours that a receive's message invalidated.
    #[doc(alias = "invalidated_rkey")]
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
        // mlx4 may leave an earlier completion's flags set in that of an invalidation. The two
        // flags share one field, so the invalidation wins.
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
    #[doc(alias = "IBV_WC_SEND")]
    Send,
    /// An RDMA write.
    #[doc(alias = "IBV_WC_RDMA_WRITE")]
    Write,
    /// An RDMA read.
    #[doc(alias = "IBV_WC_RDMA_READ")]
    Read,
    /// A receive.
    #[doc(alias = "IBV_WC_RECV")]
    Receive,
    /// A receive that a peer's write with immediate data used up. Its buffers come back empty,
    /// and the length is that of the write.
    #[doc(alias = "IBV_WC_RECV_RDMA_WITH_IMM")]
    ReceiveOfWrite,
    /// A fetch-and-add, or a compare-and-swap.
    #[doc(alias("IBV_WC_FETCH_ADD", "IBV_WC_COMP_SWAP"))]
    Atomic,
    /// A loan, whose key is now invalid.
    /// Its length is that of the buffer, whatever the peer did.
    Loan,
    /// The binding of a window.
    #[doc(alias = "IBV_WC_BIND_MW")]
    Bind,
    /// The invalidation of a window.
    #[doc(alias = "IBV_WC_LOCAL_INV")]
    Invalidate,
}

impl Kind {
    /// Whether the request was posted to the receive queue.
    pub fn is_receive(self) -> bool {
        matches!(self, Self::Receive | Self::ReceiveOfWrite)
    }
}
