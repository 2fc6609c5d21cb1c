//! Batches of sends, writes, reads and atomic operations.
//!
//! Each method checks one request and stages it in the `SendQueue`, and `submit` posts them all. A
//! request of one buffer takes the inlined fast path in `add`, and other lists go through
//! `add_any`.

use std::mem;

use super::send_queue::{NO_REMOTE, SendQueue};
use super::{Refused, Staged, StagedPlain, Unsubmitted};
use crate::backend::{AtomicTarget, opcode};
use crate::cold::unusual;
use crate::completion::{Posted, Resource, Slot};
use crate::engine::Side;
use crate::{Buffer, Buffers, Error, Frozen, Kind, Remote, Result};

pub(super) const ATOMIC_SIZE: usize = size_of::<u64>();
const NO_INVALIDATION: Error = Error::Unsupported("sends with invalidate");

/// Sends, writes and reads that go to the device together, in order, in one `ibv_post_send`.
///
/// Dropping a batch submits it. What the device refuses then, and all of a forgotten batch, stays
/// with the queue pair: it goes with the next batch, or is flushed at the queue pair's end.
///
/// ```
/// # use ibcm_datapath::*;
/// # fn run(queue_pair: &mut QueuePair<u32>, data: Buffer, note: Buffer, to: Remote)
/// # -> Result<()> {
/// let mut batch = queue_pair.batch();
/// batch.write(data, to, 1)?.unsignalled();
/// batch.send(note, 2)?.immediate(7);
/// batch.submit()?;
/// # Ok(())
/// # }
/// ```
#[doc(alias = "ibv_post_send")]
pub struct Batch<'a, T>(pub(crate) &'a mut SendQueue<T>);

impl<T> Batch<'_, T> {
    /// Adds a send of the buffers' bytes, as one message, to the peer's next receive.
    ///
    /// # Errors
    ///
    /// It hands the request back with:
    ///
    /// - [`Error::NotReady`] before RTS.
    /// - [`Error::QueueFull`] if the send queue is full.
    /// - [`Error::ForeignBuffer`] if a buffer is of another domain.
    /// - [`Error::OutOfRange`] for more buffers than
    ///   [`send_segments`](field@crate::QueueSizes::send_segments), or more bytes than
    ///   [`MAX_MESSAGE`](crate::MAX_MESSAGE).
    #[doc(alias("IBV_WR_SEND", "rdma_post_send", "rdma_post_sendv"))]
    #[inline(always)]
    pub fn send(&mut self, buffers: impl Into<Buffers>, tag: T) -> Result<Staged<'_>, Refused<T>> {
        self.add(Kind::Send, buffers.into(), NO_REMOTE, tag)
    }

    /// Adds a write of the buffers' bytes to the start of `to`.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] if the bytes do not fit in `to`, and the errors of
    /// [`send`](Self::send).
    #[doc(alias("IBV_WR_RDMA_WRITE", "rdma_post_write", "rdma_post_writev"))]
    #[inline(always)]
    pub fn write(
        &mut self,
        buffers: impl Into<Buffers>,
        to: Remote,
        tag: T,
    ) -> Result<Staged<'_>, Refused<T>> {
        self.add(Kind::Write, buffers.into(), to, tag)
    }

    /// Adds a read that fills each buffer's length from the start of `from`.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] if the buffers are longer than `from`, and the errors of
    /// [`send`](Self::send).
    #[doc(alias("IBV_WR_RDMA_READ", "rdma_post_read", "rdma_post_readv"))]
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
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] if the device has no such send, and the errors of
    /// [`send`](Self::send).
    #[doc(alias = "IBV_WR_SEND_WITH_INV")]
    #[inline]
    pub fn send_and_invalidate(
        &mut self,
        buffers: impl Into<Buffers>,
        key: u32,
        tag: T,
    ) -> Result<StagedPlain<'_>, Refused<T>> {
        if !self.0.can_invalidate {
            return Err(Refused { error: NO_INVALIDATION, buffers: buffers.into(), tag });
        }
        Ok(self.send(buffers, tag)?.invalidating(key))
    }

    /// Adds a send of `header`, which may be `()`, and then `data`, as one message. The request
    /// keeps a clone of `data` until it is polled; its completion has only the header. Each of the
    /// two counts against [`send_segments`](crate::QueueSizes::send_segments).
    ///
    /// # Errors
    ///
    /// It fails as [`send`](Self::send) does.
    #[inline]
    pub fn send_frozen(
        &mut self,
        header: impl Into<Buffers>,
        data: &Frozen,
        tag: T,
    ) -> Result<Staged<'_>, Refused<T>> {
        self.0.add_any(Kind::Send, header.into(), Some(data), NO_REMOTE, tag)?;
        Ok(self.0.newest())
    }

    /// Adds a write of `data` to the start of `to`. The request keeps a clone of it until it is
    /// polled.
    ///
    /// # Errors
    ///
    /// It fails as [`write`](Self::write) does.
    #[inline]
    pub fn write_frozen(
        &mut self,
        data: &Frozen,
        to: Remote,
        tag: T,
    ) -> Result<Staged<'_>, Refused<T>> {
        self.0.add_any(Kind::Write, Buffers::default(), Some(data), to, tag)?;
        Ok(self.0.newest())
    }

    /// Adds `addend` to the 8 bytes at the start of `at`, whose address must be a multiple of 8.
    /// The buffer gets what they held: see [`Completion::fetched`](crate::Completion::fetched).
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] if the device has no atomic operations, [`Error::OutOfBounds`] if the
    /// buffer or `at` holds less than 8 bytes, and the errors of [`send`](Self::send). A misaligned
    /// address is left to the device to report.
    #[doc(alias = "IBV_WR_ATOMIC_FETCH_AND_ADD")]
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
    ///
    /// # Errors
    ///
    /// It fails as [`fetch_add`](Self::fetch_add) does.
    #[doc(alias = "IBV_WR_ATOMIC_CMP_AND_SWP")]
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
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`] for more bytes than
    /// [`inline_bytes`](field@crate::QueueSizes::inline_bytes), [`Error::NotReady`] before RTS, and
    /// [`Error::QueueFull`] if the send queue is full.
    #[doc(alias = "IBV_SEND_INLINE")]
    #[inline]
    pub fn send_inline(&mut self, bytes: &[u8], tag: T) -> Result<Staged<'_>, Refused<T>> {
        self.add_inline(Kind::Send, bytes, NO_REMOTE, tag)
    }

    /// Adds an [inline](Self::send_inline) send that also
    /// [invalidates](Self::send_and_invalidate) the peer's key `key`.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] if the device has no such send, and the errors of
    /// [`send_inline`](Self::send_inline).
    #[inline]
    pub fn send_inline_and_invalidate(
        &mut self,
        bytes: &[u8],
        key: u32,
        tag: T,
    ) -> Result<StagedPlain<'_>, Refused<T>> {
        if !self.0.can_invalidate {
            return Err(Refused { error: NO_INVALIDATION, buffers: Buffers::default(), tag });
        }
        Ok(self.send_inline(bytes, tag)?.invalidating(key))
    }

    /// Adds a write of a few bytes that are copied into the request, and so need no buffer.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] if the bytes do not fit in `to`, and the errors of
    /// [`send_inline`](Self::send_inline).
    #[inline]
    pub fn write_inline(
        &mut self,
        bytes: &[u8],
        to: Remote,
        tag: T,
    ) -> Result<Staged<'_>, Refused<T>> {
        self.add_inline(Kind::Write, bytes, to, tag)
    }

    /// How many more requests fit in the send queue.
    pub fn room(&self) -> usize {
        self.0.work.room()
    }

    /// Posts the batch's requests, with one doorbell.
    ///
    /// # Errors
    ///
    /// If the device refuses a request, that one and all after it are handed back, with
    /// [`Error::QueueFull`] or [`Error::Device`].
    #[inline(always)]
    pub fn submit(self) -> Result<(), Unsubmitted<T>> {
        let mut batch = mem::ManuallyDrop::new(self);
        let queue = &mut *batch.0;
        match queue.doorbell() {
            Ok(()) => Ok(()),
            Err(cause) => Err(queue.take_back(cause)),
        }
    }

    #[inline(always)]
    fn add(
        &mut self,
        kind: Kind,
        mut buffers: Buffers,
        remote: Remote,
        tag: T,
    ) -> Result<Staged<'_>, Refused<T>> {
        let Some((validated, mut buffer)) =
            self.0.work.validate_one(&mut buffers, Side::Send, remote.length())
        else {
            unusual();
            self.0.add_any(kind, mem::take(&mut buffers), None, remote, tag)?;
            // SAFETY: it has just staged one.
            unsafe { self.0.work.ring.assume_staged() };
            return Ok(self.0.newest());
        };
        if matches!(kind, Kind::Read | Kind::Atomic) {
            buffer.note_filled();
        }
        Ok(self.0.stage(validated, (kind, remote), Posted::Plain { tag, buffer, kind }))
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
        let staged = self.add(Kind::Atomic, buffer.into(), at, tag).map_err(|mut refused| {
            // The buffer had this length before, so it fits.
            let _ = refused.buffers[0].set_len(length);
            refused
        })?;
        staged.request.opcode = opcode;
        staged.request.target.atomic =
            AtomicTarget { address: at.address(), compare_or_add, swap, key: at.key() };
        Ok(StagedPlain(staged))
    }

    #[inline]
    fn add_inline(
        &mut self,
        kind: Kind,
        bytes: &[u8],
        remote: Remote,
        tag: T,
    ) -> Result<Staged<'_>, Refused<T>> {
        let validated = match self.0.validate_inline(bytes, remote.length()) {
            Ok(validated) => validated,
            Err(error) => return Err(Refused { error, buffers: Buffers::default(), tag }),
        };
        let slot = Slot::new(Some(tag), kind, Buffers::default(), validated.length);
        let flag = self.0.inline.flag();
        let staged = self.0.stage(validated, (kind, remote), Posted::Other(slot));
        staged.request.flags |= flag;
        Ok(staged)
    }
}

impl<T> SendQueue<T> {
    /// Stages any request that has buffers.
    #[cold]
    #[inline(never)]
    fn add_any(
        &mut self,
        kind: Kind,
        mut buffers: Buffers,
        frozen: Option<&Frozen>,
        remote: Remote,
        tag: T,
    ) -> Result<(), Refused<T>> {
        let validated = match self.work.validate(&buffers, frozen, remote.length()) {
            Ok(validated) => validated,
            Err(error) => return Err(Refused { error, buffers, tag }),
        };
        if matches!(kind, Kind::Read | Kind::Atomic) {
            buffers.all_mut().iter_mut().for_each(Buffer::note_filled);
        }
        let posted = match buffers.take_only(|_| frozen.is_none()) {
            Some(buffer) => Posted::Plain { tag, buffer, kind },
            None => Posted::Other(Slot {
                resource: frozen.cloned().map_or(Resource::Nothing, Resource::Frozen),
                ..Slot::new(Some(tag), kind, buffers, validated.length)
            }),
        };
        self.stage(validated, (kind, remote), posted);
        Ok(())
    }
}

impl<T> Drop for Batch<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.submit_staged();
    }
}
