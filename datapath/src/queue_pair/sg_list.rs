//! Turns a request's buffers into its scatter-gather list.

use crate::backend::Segment;
use crate::{Buffers, Domain, Error, MAX_MESSAGE, MAX_SEGMENTS, Result};

/// Fills `list` from `buffers`, and returns the number of segments and of bytes.
///
/// The buffers must be of `domain`, be at most `max` in number, and hold at most `room` bytes.
/// With `whole`, each segment covers its buffer's capacity and not just its length.
#[inline(always)]
pub(super) fn build_sg_list(
    buffers: &Buffers,
    (domain, max, whole): (&Domain, u32, bool),
    room: u64,
    list: &mut [Segment; MAX_SEGMENTS],
) -> Result<(i32, u32)> {
    Error::check_range("the number of buffers", buffers.len() as u64, 0, max)?;
    let (mut count, mut length) = (0, 0);
    for buffer in buffers.iter() {
        if buffer.domain() != domain {
            return Err(Error::ForeignBuffer);
        }
        let segment = buffer.segment(whole);
        list[count] = segment;
        // Some devices read a length of 0 as 2 GiB.
        count += usize::from(segment.length != 0);
        length += u64::from(segment.length);
    }
    Error::check_range("the length of a request", length, 0, MAX_MESSAGE)?;
    Error::check_bounds(0, length, room)?;
    Ok((count as i32, length as u32))
}
