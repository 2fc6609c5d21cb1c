//! Read-only buffers, which many sends can share.
//!
//! A `Frozen` is a counted reference to a `Buffer`, and a range of its bytes. Each request that
//! sends it keeps a clone in its `Slot`.

use std::fmt;
use std::ops::{Bound, Deref, Range, RangeBounds};

use bytes::Bytes;

use super::Buffer;
use crate::backend::Segment;
use crate::lock_free::Share;
use crate::{Domain, Error, Result};

/// Registered bytes that are read-only, and so can be in any number of sends and writes at once:
/// see [`Batch::send_frozen`](crate::Batch::send_frozen).
///
/// A clone or a [`slice`](Self::slice) copies and allocates nothing. The buffer goes back to its
/// pool once the last of them is dropped, and the last request has been polled.
///
/// ```
/// # use ibcm_datapath::*;
/// # fn run(block: Buffer, replicas: &mut [QueuePair<()>]) -> Result<()> {
/// let block = block.freeze();
/// for replica in replicas {
///     let mut batch = replica.batch();
///     batch.send_frozen((), &block, ())?;
///     batch.submit()?;
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Frozen {
    buffer: Share<Buffer>,
    range: Range<u32>,
}

impl Buffer {
    /// Makes its first `len()` bytes read-only. It copies none of them, but allocates once.
    pub fn freeze(self) -> Frozen {
        Frozen { range: 0..self.len() as u32, buffer: Share::new(self) }
    }
}

impl Frozen {
    /// A part of its bytes.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] if the range is reversed, or goes past the end.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len(),
        };
        Error::check_bounds(0, start as u64, end.min(self.len()) as u64)?;
        Error::check_bounds(start as u64, (end - start) as u64, self.len() as u64)?;
        let range = self.range.start + start as u32..self.range.start + end as u32;
        Ok(Self { buffer: self.buffer.clone(), range })
    }

    /// The domain whose queue pairs take it.
    pub fn domain(&self) -> &Domain {
        self.buffer.whole().domain()
    }

    /// The whole buffer, and the scatter-gather element for this range of it.
    pub(crate) fn segment(&self) -> (&Buffer, Segment) {
        let buffer = self.buffer.whole();
        let address = buffer.segment().address + u64::from(self.range.start);
        (buffer, Segment { address, length: self.range.len() as u32, ..*buffer.segment() })
    }
}

impl Deref for Frozen {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.buffer.whole()[self.range.start as usize..self.range.end as usize]
    }
}

impl AsRef<[u8]> for Frozen {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

/// It copies nothing, so the buffer stays out of its pool for as long as the `Bytes` live.
impl From<Frozen> for Bytes {
    fn from(frozen: Frozen) -> Self {
        Self::from_owner(frozen)
    }
}

impl fmt::Debug for Frozen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Frozen({} bytes)", self.range.len())
    }
}
