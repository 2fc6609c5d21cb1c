//! The next send of a `FixedQueuePair`. The program writes into the buffer of the next free node of
//! the send ring, and `send` or `write` then stages that node.

use std::num::NonZeroUsize;
use std::ops::{Deref, DerefMut};
use std::{fmt, slice};

use crate::backend::{MemoryTarget, SendRequest, opcode};
use crate::engine::{Node, RequestRing};
use crate::{Error, Remote, Result};

/// The next send buffer of a [`FixedQueuePair`](crate::FixedQueuePair). It dereferences to all its
/// bytes, which are as their last use left them. Dropping it sends nothing.
pub struct Draft<'a> {
    pub(super) ring: &'a mut RequestRing<()>,
    /// The next free node. Its first segment has a buffer of `size` bytes.
    pub(super) node: Node<()>,
    pub(super) size: NonZeroUsize,
}

impl<'a> Draft<'a> {
    /// Makes its first `length` bytes a message, which goes with the next submit.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] if `length` is more than the buffer holds.
    #[inline]
    pub fn send(self, length: usize) -> Result<()> {
        self.stage(length, opcode::SEND).map(drop)
    }

    /// Makes its first `length` bytes a write to the start of `to`, which goes with the next
    /// submit.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] if `length` is more than the buffer or `to` holds.
    #[inline]
    pub fn write(self, length: usize, to: Remote) -> Result<()> {
        Error::check_bounds(0, length as u64, to.length())?;
        self.stage(length, opcode::WRITE)?.target.memory =
            MemoryTarget { address: to.address(), key: to.key() };
        Ok(())
    }

    #[inline]
    fn stage(self, length: usize, opcode: u32) -> Result<&'a mut SendRequest> {
        Error::check_bounds(0, length as u64, self.size.get() as u64)?;
        // SAFETY: the node is vacant, and stays ours until the doorbell.
        let own = unsafe {
            self.ring.nodes.push(self.node, ());
            &mut *self.node.request()
        };
        own.segments[0].length = length as u32;
        // Some devices read a length of 0 as 2 GiB.
        (own.request.segment_count, own.request.opcode) = ((length != 0).into(), opcode);
        Ok(&mut own.request)
    }

    #[inline]
    fn start(&self) -> *mut u8 {
        // SAFETY: the node is vacant, and so ours alone.
        unsafe { (*self.node.request()).segments[0].start() }
    }
}

impl Deref for Draft<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped and initialised, and the device is done with a vacant node.
        unsafe { slice::from_raw_parts(self.start(), self.size.get()) }
    }
}

impl DerefMut for Draft<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { slice::from_raw_parts_mut(self.start(), self.size.get()) }
    }
}

impl fmt::Debug for Draft<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Draft({} bytes)", self.size)
    }
}
