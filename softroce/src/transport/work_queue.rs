//! A ring of posted requests with their buffer lists and inline data. Send queues, receive queues
//! and shared receive queues all use it. It is allocated once, so that a post allocates nothing.

use std::collections::VecDeque;

use ibcm_datapath::backend::Segment;
use rustix::io::Errno;

/// The longest message that InfiniBand allows.
pub const MAX_MESSAGE: u32 = 1 << 31;

pub struct WorkQueue<T> {
    /// Each request, and how many segments it has.
    entries: VecDeque<(T, usize)>,
    depth: usize,
    front_slot: usize,
    segments: Box<[Segment]>,
    segments_each: usize,
    inline: Box<[u8]>,
    inline_each: usize,
}

/// The length of a message in these buffers.
pub fn total_length(segments: &[Segment]) -> u64 {
    segments.iter().map(|segment| u64::from(segment.length)).sum()
}

impl<T> WorkQueue<T> {
    pub fn new(depth: u32, segments_each: u32, inline_each: u32) -> Self {
        let [depth, segments_each, inline_each] =
            [depth, segments_each, inline_each].map(|size| size as usize);
        Self {
            entries: VecDeque::with_capacity(depth),
            depth,
            // Start at the last slot, so that even a short test makes the ring wrap.
            front_slot: depth.saturating_sub(1),
            segments: vec![Segment::default(); depth * segments_each].into(),
            segments_each,
            inline: vec![0; depth * inline_each].into(),
            inline_each,
        }
    }

    /// Adds a request, and returns room for its `inline` bytes.
    pub fn push(&mut self, work: T, list: &[Segment], inline: usize) -> Result<&mut [u8], Errno> {
        if list.len() > self.segments_each || inline > self.inline_each {
            return Err(Errno::INVAL);
        }
        if self.entries.len() == self.depth {
            return Err(Errno::NOMEM);
        }
        let slot = self.slot(self.entries.len());
        self.entries.push_back((work, list.len()));
        self.segments[slot * self.segments_each..][..list.len()].copy_from_slice(list);
        Ok(&mut self.inline[slot * self.inline_each..][..inline])
    }

    pub fn pop(&mut self) -> Option<T> {
        let (work, _) = self.entries.pop_front()?;
        self.front_slot = self.slot(1);
        Some(work)
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn room(&self) -> usize {
        self.depth - self.entries.len()
    }

    pub fn clear(&mut self) {
        self.entries.clear();
    }

    /// The request that has `index` others before it, and its buffers.
    pub fn get(&self, index: usize) -> Option<(&T, &[Segment])> {
        let (work, count) = self.entries.get(index)?;
        Some((work, &self.segments[self.slot(index) * self.segments_each..][..*count]))
    }

    pub fn inline(&self, index: usize) -> &[u8] {
        &self.inline[self.slot(index) * self.inline_each..][..self.inline_each]
    }

    /// How many requests at the front satisfy `passed`. Those that do must precede all others.
    pub fn count_leading(&self, passed: impl Fn(&T) -> bool) -> usize {
        self.entries.partition_point(|(work, _)| passed(work))
    }

    fn slot(&self, index: usize) -> usize {
        (self.front_slot + index) % self.depth
    }
}
