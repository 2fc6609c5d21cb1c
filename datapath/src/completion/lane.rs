//! How a request ID names its queue.

/// The top half of a request ID; the bottom half names the request within its queue. From the top:
/// 1 bit for a shared receive queue, 10 of generation, 20 of index, and 1 for a receive queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Lane(u32);

impl Lane {
    pub const ROUTES: usize = 1 << 20;
    const SHARED: u32 = 1 << 31;

    /// The lane of a route's send queue.
    pub fn new(index: usize, generation: u32) -> Self {
        Self((generation << 21 | (index as u32) << 1) & !Self::SHARED)
    }

    #[inline]
    pub fn of(id: u64) -> Self {
        Self((id >> 32) as u32)
    }

    #[inline]
    pub fn id(self, sequence: u32) -> u64 {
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
        (self.0 >> 1) as usize % Self::ROUTES
    }

    /// 0 for the send queue, and 1 for the receive queue.
    #[inline]
    pub fn queue(self) -> usize {
        self.0 as usize & 1
    }
}
