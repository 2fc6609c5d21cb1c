//! Batches of sends, writes and reads.

use std::{io, mem, ptr};

use super::work_queue::{Admitted, WorkQueue};
use super::{Refused, Unsubmitted};
use crate::completion::route::Slot;
use crate::seam::{AtomicTarget, Bind, MemoryTarget, SendRequest, Target, opcode, send_flag};
use crate::{Buffers, Error, Kind, Remote, Result};

/// The room at the peer for a send, which only the peer knows.
const ANYWHERE: Remote = Remote::new(0, 0, u64::MAX);

pub(super) struct SendQueue<T> {
    pub work: WorkQueue<T, SendRequest>,
    inline_bytes: u32,
    /// Copies of inline data, by position: the caller's borrow may end before the doorbell.
    inline: Vec<u8>,
    /// How many more requests in a row may go unsignalled.
    silence_left: u32,
}

impl<T> SendQueue<T> {
    pub fn new(work: WorkQueue<T, SendRequest>, inline_bytes: u32) -> Self {
        let depth = work.slots.depth();
        let inline = vec![0; depth.next_power_of_two() as usize * inline_bytes as usize];
        Self { work, inline_bytes, inline, silence_left: depth / 2 }
    }

    #[inline]
    fn admit_inline(&mut self, bytes: &[u8], room: u64) -> Result<Admitted> {
        let length = bytes.len() as u64;
        Error::check_range("the length of inline data", length, 0, self.inline_bytes)?;
        Error::check_bounds(0, length, room)?;
        let offset = self.work.next_position() * self.inline_bytes as usize;
        let copy = self.inline.as_mut_ptr().wrapping_add(offset);
        let admitted = self.work.admit_inline(copy, length as u32)?;
        // SAFETY: each position has `inline_bytes` of its own, and this one is free. A reference
        // to the vector's bytes would invalidate the addresses that are staged already.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), copy, bytes.len()) };
        Ok(admitted)
    }

    /// In ERR: has the unsignalled requests at the end reported, which no flush does if they worked.
    pub fn report_silent(&mut self) {
        let buffers = Buffers::default();
        if self.silence_left < self.work.slots.depth() / 2
            && let Ok(admitted) = self.work.admit(&buffers, 0)
        {
            let slot = Slot { tag: None, buffers, kind: Kind::Write, length: 0 };
            self.work.push(slot, request(admitted, Kind::Write, ANYWHERE, 0));
            let _refused_stay_staged = self.doorbell();
        }
    }

    #[inline]
    fn doorbell(&mut self) -> io::Result<()> {
        // Only a completion frees slots, so a full queue must hold a signalled request.
        for request in &mut self.work.staged {
            if request.flags & send_flag::SIGNALLED == 0 && self.silence_left > 0 {
                self.silence_left -= 1;
            } else {
                request.flags |= send_flag::SIGNALLED;
                self.silence_left = self.work.slots.depth() / 2;
            }
        }
        // The signalled request may be among those refused.
        self.work.doorbell().inspect_err(|_| self.silence_left = 0)
    }
}

/// Sends, writes and reads that go to the device together, in order, with one doorbell.
///
/// Dropping a batch submits it. What the device refuses then, and all of a forgotten batch, stays
/// with the queue pair: it goes with the next batch, or is flushed at the queue pair's end.
pub struct Batch<'a, T>(pub(super) &'a mut SendQueue<T>);

impl<T> Batch<'_, T> {
    /// Adds a send of the buffers' bytes, as one message, to the peer's next receive.
    #[inline]
    pub fn send(&mut self, buffers: impl Into<Buffers>, tag: T) -> Result<Staged<'_>, Refused<T>> {
        self.add(Kind::Send, buffers.into(), ANYWHERE, tag).map(Staged)
    }

    /// Adds a write of the buffers' bytes to the start of `to`.
    #[inline]
    pub fn write(
        &mut self,
        buffers: impl Into<Buffers>,
        to: Remote,
        tag: T,
    ) -> Result<Staged<'_>, Refused<T>> {
        self.add(Kind::Write, buffers.into(), to, tag).map(Staged)
    }

    /// Adds a read that fills each buffer's length from the start of `from`.
    #[inline]
    pub fn read(
        &mut self,
        buffers: impl Into<Buffers>,
        from: Remote,
        tag: T,
    ) -> Result<StagedRead<'_>, Refused<T>> {
        self.add(Kind::Read, buffers.into(), from, tag).map(StagedRead)
    }

    /// Adds a send of a few bytes that are copied into the request, and so need no buffer.
    #[inline]
    pub fn send_inline(&mut self, bytes: &[u8], tag: T) -> Result<Staged<'_>, Refused<T>> {
        self.add_inline(Kind::Send, bytes, ANYWHERE, tag).map(Staged)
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
        batch.0.doorbell().map_err(|cause| batch.0.work.take_back(cause))
    }

    #[inline]
    fn add(
        &mut self,
        kind: Kind,
        buffers: Buffers,
        remote: Remote,
        tag: T,
    ) -> Result<&mut SendRequest, Refused<T>> {
        let admitted = self.0.work.admit(&buffers, remote.length());
        let build = |admitted| request(admitted, kind, remote, 0);
        self.0.work.stage(admitted, (kind, buffers, tag), build)
    }

    #[inline]
    fn add_inline(
        &mut self,
        kind: Kind,
        bytes: &[u8],
        remote: Remote,
        tag: T,
    ) -> Result<&mut SendRequest, Refused<T>> {
        let admitted = self.0.admit_inline(bytes, remote.length());
        let build = |admitted| request(admitted, kind, remote, send_flag::INLINE);
        self.0.work.stage(admitted, (kind, Buffers::default(), tag), build)
    }
}

impl<T> Drop for Batch<'_, T> {
    fn drop(&mut self) {
        let _refused_stay_staged = self.0.doorbell();
    }
}

#[inline]
fn request(admitted: Admitted, kind: Kind, remote: Remote, flags: u32) -> SendRequest {
    let mut target = Target { atomic: AtomicTarget::default() };
    target.memory = MemoryTarget { address: remote.address(), key: remote.key() };
    SendRequest {
        id: admitted.id,
        next: ptr::null(),
        segments: ptr::null(),
        segment_count: admitted.segment_count,
        opcode: match kind {
            Kind::Write => opcode::WRITE,
            Kind::Read => opcode::READ,
            _ => opcode::SEND,
        },
        flags: flags | send_flag::SIGNALLED,
        immediate_or_key: 0,
        target,
        remote_srq: 0,
        bind: Bind::default(),
    }
}

/// A send or write in a batch, whose options can still be set.
pub struct Staged<'a>(&'a mut SendRequest);

/// A read in a batch, whose options can still be set.
pub struct StagedRead<'a>(&'a mut SendRequest);

macro_rules! common_options {
    () => {
        /// Spares the device a completion: the request is reported when a later one completes.
        /// One is signalled all the same whenever half the queue's depth have not been.
        #[inline]
        pub fn unsignalled(self) -> Self {
            self.0.flags &= !send_flag::SIGNALLED;
            self
        }

        /// Holds the request back until every earlier read has completed.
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

impl StagedRead<'_> {
    common_options!();
}
