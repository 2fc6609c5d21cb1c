//! Receive buffers that are posted, filled and read in turn.

use std::{io, ptr, slice};

use crate::QpControl;
use crate::backend::{ReceiveRequest, Segment, WorkCompletion, wc_opcode};

/// Set in a receive's ID, and in no address of a send's slot.
const RECEIVE_BIT: u64 = 1;

pub(super) struct Receives {
    /// Each with the length of its last message.
    buffers: Box<[(Segment, u32)]>,
    list: Vec<ReceiveRequest>,
    /// Totals of the buffers posted, filled and read. Each is at most the one before.
    posted: u64,
    filled: u64,
    read: u64,
}

impl Receives {
    pub fn new(segments: impl Iterator<Item = Segment>) -> Self {
        let buffers: Box<[_]> = segments.map(|segment| (segment, 0)).collect();
        Self { list: Vec::with_capacity(buffers.len()), buffers, posted: 0, filled: 0, read: 0 }
    }

    /// A buffer that the device refuses counts as posted, and so is never read.
    pub fn post(&mut self, control: &QpControl) -> io::Result<()> {
        let end = self.read + self.buffers.len() as u64;
        let numbers = std::mem::replace(&mut self.posted, end)..end;
        if numbers.is_empty() {
            return Ok(());
        }
        self.list.clear();
        self.list.extend(numbers.map(|number| ReceiveRequest {
            id: number << 1 | RECEIVE_BIT,
            next: ptr::null(),
            segments: &self.buffers[(number % self.buffers.len() as u64) as usize].0,
            segment_count: 1,
        }));
        let first = self.list.as_mut_ptr();
        for index in 1..self.list.len() {
            // SAFETY: both are within the list.
            unsafe { (*first.add(index - 1)).next = first.add(index) };
        }
        // SAFETY: the requests are linked. Their buffers are not read until they complete, and
        // outlive the queue pair.
        unsafe { control.device().backend().post_receive(control.handle(), &self.list) }
            .map_err(|refused| refused.cause)
    }

    /// Takes a success, unless it is of a request that is not ours.
    pub fn complete(&mut self, work: &WorkCompletion) {
        if self.filled < self.posted && work.id == self.filled << 1 | RECEIVE_BIT {
            let (segment, length) = &mut self.buffers[self.index(self.filled)];
            let is_write = work.opcode == wc_opcode::RECEIVE_OF_WRITE;
            *length = if is_write { 0 } else { work.length.min(segment.length) };
            self.filled += 1;
        }
    }

    #[inline]
    pub fn has_unread(&self) -> bool {
        self.read < self.filled
    }

    #[inline]
    pub fn read(&mut self) -> Option<&[u8]> {
        let index = self.has_unread().then(|| self.index(self.read))?;
        let (segment, length) = &self.buffers[index];
        self.read += 1;
        // SAFETY: the device is done with the buffer, and only `post` gives it back.
        Some(unsafe { slice::from_raw_parts(segment.start(), *length as usize) })
    }

    #[inline]
    fn index(&self, number: u64) -> usize {
        (number % self.buffers.len() as u64) as usize
    }
}
