//! Checks a request's buffers, and turns them into its scatter-gather list. Work queues, shared
//! receive queues and posters all use this one set of checks.

use crate::backend::Segment;
use crate::engine::Side;
use crate::{Buffer, Buffers, Domain, Error, Frozen, MAX_MESSAGE, MAX_SEGMENTS, Result};

/// Which lists a queue takes.
#[derive(Clone, Copy)]
pub(crate) struct Rules {
    /// The [`Domain::id`] of their buffers.
    pub domain: usize,
    /// Which queue it is. A receive offers each buffer's capacity, and not just its length.
    pub side: Side,
    max_segments: u32,
}

impl Rules {
    pub fn new(domain: &Domain, side: Side, max_segments: u32) -> Self {
        Self { domain: domain.id(), side, max_segments }
    }
}

/// Fills `list` from `buffers` and then `frozen`, which may hold `room` bytes at most. It returns
/// the number of segments and of bytes.
#[inline]
pub(super) fn build_sg_list(
    buffers: &Buffers,
    frozen: Option<&Frozen>,
    rules: &Rules,
    room: u64,
    list: &mut [Segment; MAX_SEGMENTS],
) -> Result<(i32, u32)> {
    let given = buffers.all().len() + usize::from(frozen.is_some());
    Error::check_range("the number of buffers", given as u64, 0, rules.max_segments)?;
    let is_whole = rules.side == Side::Receive;
    let segment_of = |it: &Buffer| if is_whole { it.whole_segment() } else { *it.segment() };
    let owned = buffers.all().iter().map(|buffer| (buffer, segment_of(buffer)));
    let (mut count, mut length) = (0, 0);
    for (buffer, segment) in owned.chain(frozen.map(Frozen::segment)) {
        if !buffer.is_of(rules.domain) {
            return Err(Error::ForeignBuffer);
        }
        list[count] = segment;
        // Some devices read a length of 0 as 2 GiB.
        count += usize::from(segment.length != 0);
        length += u64::from(segment.length);
    }
    Error::check_range("the length of a request", length, 0, MAX_MESSAGE)?;
    Error::check_bounds(0, length, room)?;
    Ok((count as i32, length as u32))
}
