//! How a work request ID (`wr_id`) names its queue.
//!
//! The program's tag stays in the ring, and the device gets this ID. Polling uses it to find the
//! ring and the node that a work completion belongs to.

/// The top half of a request ID; the bottom half names the request within its queue. From the top:
/// 1 bit for a shared receive queue, 10 of generation, 20 of index, and 1 for a receive queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct QueueId(u32);

impl QueueId {
    pub const MAX_INDEXES: usize = 1 << 20;
    const SHARED: u32 = 1 << 31;

    /// The ID of the send queue of the queue pair with this index.
    pub fn new(index: usize, generation: u32) -> Self {
        Self((generation << 21 | (index as u32) << 1) & !Self::SHARED)
    }

    #[inline]
    pub fn from_wr_id(id: u64) -> Self {
        Self((id >> 32) as u32)
    }

    #[inline]
    pub fn wr_id(self, sequence: u32) -> u64 {
        u64::from(self.0) << 32 | u64::from(sequence)
    }

    #[inline]
    pub fn receiving(self) -> Self {
        Self(self.0 | 1)
    }

    pub fn shared(self) -> Self {
        Self(self.0 | Self::SHARED)
    }

    #[inline]
    pub fn index(self) -> usize {
        (self.0 >> 1) as usize % Self::MAX_INDEXES
    }

    /// 0 for the send queue, and 1 for the receive queue.
    #[inline]
    pub fn queue(self) -> usize {
        self.0 as usize & 1
    }
}
