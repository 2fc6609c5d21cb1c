//! A stream's receives, and the bytes that are unread. `Flow` adds each chunk that arrives, and
//! asks here which credits can go back to the peer.

use std::collections::VecDeque;

use ibcm_datapath::{Buffer, Pool, QueuePair};

use super::memory::Extra;
use super::sizes::{CHUNK, DEPTH};
use crate::Result;

/// The receives of a stream that is not busy: for a message, some credits and the end of file.
/// A peer that sends more gets an RNR NAK, and tries again.
pub(super) const FEW_RECEIVES: u32 = 3;
/// How many more chunks may be held than the unread bytes would fill.
const SLACK: usize = 3;

pub(super) struct Receiving {
    few: Pool,
    pub extra: Extra,
    /// Whether the extra receives are no longer posted again.
    pub is_shrinking: bool,
    /// Buffers to post again.
    spent: Vec<Buffer>,
    /// The oldest unread bytes, copied out so that their receives are posted again.
    copied: VecDeque<u8>,
    /// The first is read up to `read_offset`.
    chunks: VecDeque<Buffer>,
    read_offset: usize,
    unread: usize,
    /// The chunks that have come, and whose credits have not gone back.
    pub credits_held: u32,
    /// Whether more has come at once than few receives are good for.
    pub is_crowded: bool,
}

impl Receiving {
    pub fn new(few: Pool) -> Self {
        Self {
            few,
            extra: Extra::new(DEPTH - FEW_RECEIVES),
            is_shrinking: false,
            spent: Vec::with_capacity(DEPTH as usize),
            copied: VecDeque::new(),
            chunks: VecDeque::new(),
            read_offset: 0,
            unread: 0,
            credits_held: 0,
            is_crowded: false,
        }
    }

    pub fn add_chunk(&mut self, chunk: Buffer) {
        self.is_crowded |= !self.chunks.is_empty() || chunk.len() == CHUNK;
        self.unread += chunk.len();
        self.credits_held += 1;
        self.extra.count(chunk.len());
        self.chunks.push_back(chunk);
    }

    pub fn add_spent(&mut self, buffer: Buffer) {
        self.spent.push(buffer);
    }

    pub fn is_empty(&self) -> bool {
        self.unread == 0
    }

    /// The credits that can go back. The unread bytes keep as many as they would fill, so that
    /// small writes do not use them up.
    pub fn credits_due(&self) -> u32 {
        self.credits_held - self.unread.div_ceil(CHUNK).max(self.chunks.len()) as u32
    }

    /// Posts every free buffer as a receive. A send for which the peer has a credit must find one,
    /// so unread chunks are copied out if they hold too many buffers.
    pub fn post(&mut self, queue_pair: &mut QueuePair<()>) -> Result<()> {
        let has_extra = self.extra.pool().is_some() && !self.is_shrinking;
        let most = if has_extra {
            self.unread.div_ceil(CHUNK) + SLACK
        } else {
            usize::from(!self.is_shrinking)
        };
        if self.chunks.len() > most {
            for chunk in self.chunks.drain(..) {
                self.copied.extend(&chunk[std::mem::take(&mut self.read_offset)..]);
                self.spent.push(chunk);
            }
        }
        match self.extra.pool() {
            Some(extra) if self.is_shrinking => {
                self.spent.retain(|buffer| buffer.pool() == self.few);
                if extra.available() == extra.count() {
                    self.extra.release();
                    self.is_shrinking = false;
                }
            }
            Some(extra) if extra.available() > 0 => {
                self.spent.extend(std::iter::from_fn(|| extra.take().ok()));
            }
            _ => {}
        }
        if self.spent.is_empty() {
            return Ok(());
        }
        let mut batch = queue_pair.recv_batch();
        self.spent.drain(..).try_for_each(|buffer| batch.recv(buffer, ()))?;
        Ok(batch.submit()?)
    }

    /// Gives `put` up to `room` unread bytes, piece by piece, and returns how many.
    pub fn peek(&self, room: usize, mut put: impl FnMut(&[u8])) -> usize {
        let (front, back) = self.copied.as_slices();
        let offsets = [self.read_offset].into_iter().chain(std::iter::repeat(0));
        let chunks = self.chunks.iter().zip(offsets).map(|(chunk, offset)| &chunk[offset..]);
        let mut left = room;
        for piece in [front, back].into_iter().chain(chunks).filter(|piece| !piece.is_empty()) {
            let count = piece.len().min(left);
            put(&piece[..count]);
            left -= count;
            if left == 0 {
                break;
            }
        }
        room - left
    }

    /// Counts bytes that `peek` has given as read.
    pub fn consume(&mut self, count: usize) {
        self.unread -= count;
        let of_copied = count.min(self.copied.len());
        if of_copied > 0 {
            self.copied.drain(..of_copied);
            if self.copied.is_empty() {
                self.copied = VecDeque::new();
            }
        }
        self.read_offset += count - of_copied;
        while let Some(length) = self.chunks.front().map(Buffer::len)
            && length <= self.read_offset
        {
            self.read_offset -= length;
            self.spent.extend(self.chunks.pop_front());
        }
    }
}
