//! Copies of the bytes of inline requests. The send queue needs them because the device reads the
//! bytes only at the doorbell, and the caller's borrow may end before that.
//!
//! A device may grant less inline data than was asked; hfi1 grants none. The copies are then kept
//! in registered memory, and go as ordinary requests.

use std::ptr;
use std::sync::Arc;

use ibcm_mad::Access;

use super::{QpControl, QueueSizes};
use crate::backend::{Segment, Sharing, send_flag};
use crate::memory::Region;
use crate::{Memory, Result};

/// Room for one copy for each node of a send queue's ring.
pub(crate) struct InlineCopies {
    /// The most bytes in one copy.
    pub size: u32,
    /// The copies, if the device has granted enough inline data.
    unregistered: Vec<u8>,
    /// The copies, if the device has granted too little inline data. The device may read them until
    /// the queue pair is destroyed or reset.
    pub region: Option<Arc<Region>>,
}

impl InlineCopies {
    pub fn new(control: &QpControl, sizes: &QueueSizes) -> Result<Self> {
        let size = sizes.inline_bytes;
        let length = (sizes.sends as usize + 1) * size as usize;
        if size <= control.inline_bytes() {
            return Ok(Self { size, unregistered: vec![0; length], region: None });
        }
        let memory = Memory::zeroed(length)?;
        let region = Region::new(control.domain(), memory, Access::empty(), Sharing::Exclusive)?;
        Ok(Self { size, unregistered: Vec::new(), region: Some(Arc::new(region)) })
    }

    /// The flag for a request that names a copy.
    #[inline]
    pub fn flag(&self) -> u32 {
        if self.region.is_some() { 0 } else { send_flag::INLINE }
    }

    /// Copies `bytes` to the room of the node with this index.
    ///
    /// # Safety
    ///
    /// The node is vacant, and there are at most [`size`](Self::size) bytes.
    #[inline]
    pub unsafe fn store(&mut self, index: usize, bytes: &[u8]) -> Segment {
        // A reference to the vector's bytes would invalidate the addresses that are staged already.
        let (start, local_key) = match &self.region {
            Some(region) => (region.start(), region.local_key),
            None => (self.unregistered.as_mut_ptr(), 0),
        };
        let copy = start.wrapping_add(index * self.size as usize);
        // SAFETY: each node has that much room of its own, which no request names while it is
        // vacant.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), copy, bytes.len()) };
        Segment { address: copy.expose_provenance() as u64, length: bytes.len() as u32, local_key }
    }
}
