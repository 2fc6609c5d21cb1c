//! The operations that a `Poster` takes. A poster hands its request to another thread, so it
//! describes the request by a value where a `Batch` has a method.

use crate::{Kind, Remote};

/// What a [`Poster`](crate::Poster) can post.
/// Each is as the method of that name on a [`Batch`](crate::Batch).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_wr_opcode")]
pub enum Operation {
    /// A receive, which takes the next message for the queue pair, whichever thread expects it.
    Receive,
    /// A send.
    #[doc(alias = "IBV_WR_SEND")]
    Send,
    /// A send with immediate data.
    #[doc(alias = "IBV_WR_SEND_WITH_IMM")]
    SendWithImmediate(u32),
    /// A send that invalidates this key of the peer's.
    #[doc(alias = "IBV_WR_SEND_WITH_INV")]
    SendAndInvalidate(u32),
    /// An RDMA write.
    #[doc(alias = "IBV_WR_RDMA_WRITE")]
    Write(Remote),
    /// An RDMA write with immediate data.
    #[doc(alias = "IBV_WR_RDMA_WRITE_WITH_IMM")]
    WriteWithImmediate(Remote, u32),
    /// An RDMA read.
    #[doc(alias = "IBV_WR_RDMA_READ")]
    Read(Remote),
    /// A fetch-and-add, with one buffer.
    #[doc(alias = "IBV_WR_ATOMIC_FETCH_AND_ADD")]
    FetchAdd(Remote, u64),
    /// A compare-and-swap, with one buffer.
    #[doc(alias = "IBV_WR_ATOMIC_CMP_AND_SWP")]
    CompareSwap {
        /// The peer's 8 bytes.
        at: Remote,
        /// What they must hold.
        expected: u64,
        /// What they then get.
        new: u64,
    },
}

impl Operation {
    pub(super) fn kind(self) -> Kind {
        self.kind_and_remote().0
    }

    pub(super) fn kind_and_remote(self) -> (Kind, Option<Remote>) {
        match self {
            Self::Receive => (Kind::Receive, None),
            Self::Send | Self::SendWithImmediate(_) | Self::SendAndInvalidate(_) => {
                (Kind::Send, None)
            }
            Self::Write(to) | Self::WriteWithImmediate(to, _) => (Kind::Write, Some(to)),
            Self::Read(from) => (Kind::Read, Some(from)),
            Self::FetchAdd(at, _) | Self::CompareSwap { at, .. } => (Kind::Atomic, Some(at)),
        }
    }
}
