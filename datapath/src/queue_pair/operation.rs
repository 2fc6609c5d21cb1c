//! The operations that a poster takes.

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
    Send,
    /// A send with immediate data.
    SendWithImmediate(u32),
    /// A send that invalidates this key of the peer's.
    SendAndInvalidate(u32),
    /// An RDMA write.
    Write(Remote),
    /// An RDMA write with immediate data.
    WriteWithImmediate(Remote, u32),
    /// An RDMA read.
    Read(Remote),
    /// A fetch-and-add, with one buffer.
    FetchAdd(Remote, u64),
    /// A compare-and-swap, with one buffer.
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
