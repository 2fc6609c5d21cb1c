//! Batches of sends, writes, reads and atomic operations.

use std::mem;

use super::send_queue::{NO_REMOTE, SendQueue, request};
use super::{Refused, Unsubmitted};
use crate::backend::{AtomicTarget, SendRequest, opcode, send_flag};
use crate::{Buffer, Buffers, Error, Kind, Remote, Result};

pub(super) const ATOMIC_SIZE: usize = size_of::<u64>();

/// Sends, writes and reads that go to the device together, in order, in one `ibv_post_send`.
///
/// Dropping a batch submits it. What the device refuses then, and all of a forgotten batch, stays
/// with the queue pair: it goes with the next batch, or is flushed at the queue pair's end.
#[doc(alias = "ibv_post_send")]
pub struct Batch<'a, T>(pub(crate) &'a mut SendQueue<T>);

impl<T> Batch<'_, T> {
    /// Adds a send of the buffers' bytes, as one message, to the peer's next receive.
    #[inline(always)]
    pub fn send(&mut self, buffers: impl Into<Buffers>, tag: T) -> Result<Staged<'_>, Refused<T>> {
        self.add(Kind::Send, buffers.into(), NO_REMOTE, tag).map(Staged)
    }

    /// Adds a write of the buffers' bytes to the start of `to`.
    #[inline(always)]
    pub fn write(
        &mut self,
        buffers: impl Into<Buffers>,
        to: Remote,
        tag: T,
    ) -> Result<Staged<'_>, Refused<T>> {
        self.add(Kind::Write, buffers.into(), to, tag).map(Staged)
    }

    /// Adds a read that fills each buffer's length from the start of `from`.
    #[inline(always)]
    pub fn read(
        &mut self,
        buffers: impl Into<Buffers>,
        from: Remote,
        tag: T,
    ) -> Result<StagedPlain<'_>, Refused<T>> {
        self.add(Kind::Read, buffers.into(), from, tag).map(StagedPlain)
    }

    /// Adds a send that also invalidates the peer's key `key`, which must be a window's or an
    /// invalidable region's.
    #[inline]
    pub fn send_and_invalidate(
        &mut self,
        buffers: impl Into<Buffers>,
        key: u32,
        tag: T,
    ) -> Result<StagedPlain<'_>, Refused<T>> {
        let request = self.add(Kind::Send, buffers.into(), NO_REMOTE, tag)?;
        (request.opcode, request.immediate_or_key) = (opcode::SEND_WITH_INVALIDATE, key);
        Ok(StagedPlain(request))
    }

    /// Adds `addend` to the 8 bytes at the start of `at`, whose address must be a multiple of 8.
    /// The buffer gets what they held: see [`Completion::fetched`](crate::Completion::fetched).
    #[inline]
    pub fn fetch_add(
        &mut self,
        buffer: Buffer,
        at: Remote,
        addend: u64,
        tag: T,
    ) -> Result<StagedPlain<'_>, Refused<T>> {
        self.add_atomic(opcode::FETCH_ADD, buffer, at, [addend, 0], tag)
    }

    /// Replaces the 8 bytes at the start of `at` with `new` if they hold `expected`. The address
    /// must be a multiple of 8, and the buffer gets what they held.
    #[inline]
    pub fn compare_swap(
        &mut self,
        buffer: Buffer,
        at: Remote,
        expected: u64,
        new: u64,
        tag: T,
    ) -> Result<StagedPlain<'_>, Refused<T>> {
        self.add_atomic(opcode::COMPARE_SWAP, buffer, at, [expected, new], tag)
    }

    /// Adds a send of a few bytes that are copied into the request, and so need no buffer.
    #[inline]
    pub fn send_inline(&mut self, bytes: &[u8], tag: T) -> Result<Staged<'_>, Refused<T>> {
        self.add_inline(Kind::Send, bytes, NO_REMOTE, tag).map(Staged)
    }

    /// Adds a write of a few bytes that are copied into the request, and so need no buffer.
    #[inline]
    pub fn write_inline(
        &mut self,
        bytes: &[u8],
        to: Remote,
        tag: T,
    ) -> Result<Staged<'_>, Refused<T>> {
        self.add_inline(Kind::Write, bytes, to, tag).map(Staged)
    }

    /// How many more requests fit in the send queue.
    pub fn room(&self) -> usize {
        self.0.work.room()
    }

    /// Rings the doorbell.
    #[inline]
    pub fn submit(self) -> Result<(), Unsubmitted<T>> {
        let mut batch = mem::ManuallyDrop::new(self);
        batch.0.doorbell().map_err(|cause| batch.0.take_back(cause))
    }

    // Inlined all the way, as each call would copy the list of buffers.
    #[inline(always)]
    fn add(
        &mut self,
        kind: Kind,
        buffers: Buffers,
        remote: Remote,
        tag: T,
    ) -> Result<&mut SendRequest, Refused<T>> {
        if matches!(kind, Kind::Read | Kind::Atomic) {
            buffers.iter().for_each(|buffer| buffer.note_written(buffer.len()));
        }
        let validated = self.0.work.validate(&buffers, remote.length());
        let build = |validated| request(validated, kind, remote, 0);
        self.0.work.stage(validated, (kind, buffers, tag), build)
    }

    #[inline]
    fn add_atomic(
        &mut self,
        opcode: u32,
        mut buffer: Buffer,
        at: Remote,
        [compare_or_add, swap]: [u64; 2],
        tag: T,
    ) -> Result<StagedPlain<'_>, Refused<T>> {
        let length = buffer.len();
        let able = self.0.has_atomics.then_some(()).ok_or(Error::Unsupported("atomic operations"));
        if let Err(error) = able.and_then(|()| buffer.set_len(ATOMIC_SIZE)) {
            return Err(Refused { error, buffers: buffer.into(), tag });
        }
        let request = self.add(Kind::Atomic, buffer.into(), at, tag).map_err(|mut refused| {
            // The buffer had this length before, so it fits.
            let _ = refused.buffers[0].set_len(length);
            refused
        })?;
        request.opcode = opcode;
        request.target.atomic =
            AtomicTarget { address: at.address(), compare_or_add, swap, key: at.key() };
        Ok(StagedPlain(request))
    }

    #[inline]
    fn add_inline(
        &mut self,
        kind: Kind,
        bytes: &[u8],
        remote: Remote,
        tag: T,
    ) -> Result<&mut SendRequest, Refused<T>> {
        let validated = self.0.validate_inline(bytes, remote.length());
        let build = |validated| request(validated, kind, remote, send_flag::INLINE);
        self.0.work.stage(validated, (kind, Buffers::default(), tag), build)
    }
}

impl<T> Drop for Batch<'_, T> {
    fn drop(&mut self) {
        // What the device refuses stays staged.
        let _ = self.0.doorbell();
    }
}

/// A send or write (`ibv_send_wr`) in a batch, whose options can still be set.
#[doc(alias = "ibv_send_wr")]
pub struct Staged<'a>(&'a mut SendRequest);

/// A request in a batch that cannot carry immediate data, whose other options can still be set.
pub struct StagedPlain<'a>(&'a mut SendRequest);

macro_rules! common_options {
    () => {
        /// Spares the device a completion: the request is reported when a later one completes.
        /// One is signalled all the same whenever half the queue's depth have not been.
        #[inline]
        pub fn unsignalled(self) -> Self {
            self.0.flags &= !send_flag::SIGNALLED;
            self
        }

        /// Holds the request back until every earlier read and atomic operation has completed.
        #[inline]
        pub fn fence(self) -> Self {
            self.0.flags |= send_flag::FENCE;
            self
        }
    };
}

impl Staged<'_> {
    common_options!();

    /// Carries `value` to the peer's completion. A write then uses up one of the peer's receives.
    #[inline]
    pub fn immediate(self, value: u32) -> Self {
        self.0.immediate_or_key = value.to_be();
        self.0.opcode = match self.0.opcode {
            opcode::SEND => opcode::SEND_WITH_IMMEDIATE,
            opcode::WRITE => opcode::WRITE_WITH_IMMEDIATE,
            with_immediate => with_immediate,
        };
        self
    }

    /// Wakes a peer that has asked to be notified of solicited messages only.
    #[inline]
    pub fn solicited(self) -> Self {
        self.0.flags |= send_flag::SOLICITED;
        self
    }
}

impl StagedPlain<'_> {
    common_options!();
}
