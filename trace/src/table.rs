//! Reassembles an SA's answer that came in several RMPP segments. The kernel does this for a live
//! port, but a capture of the wire has the segments.

use ibcm_mad::sa::SaMad;

/// The headers that each segment repeats, and the part of them that counts as RMPP's payload.
const HEADERS: usize = 56;
const SA_HEADER: usize = 20;

/// The number of an RMPP data segment, from 1, and whether it is the last.
pub fn segment(bytes: &[u8; 256]) -> Option<(u32, bool)> {
    const DATA: u8 = 1;
    const ACTIVE: u8 = 1;
    const LAST: u8 = 4;
    let [_, kind, flags, _, a, b, c, d] = *bytes[24..].first_chunk()?;
    let is_data = bytes[1] == ibcm_mad::sa::CLASS && kind == DATA && flags & ACTIVE != 0;
    is_data.then_some((u32::from_be_bytes([a, b, c, d]), flags & LAST != 0))
}

/// The whole answer that ends with `last`, or else the number of a segment that `all` lacks.
/// `None` if `last` ends no answer of several segments, or one that is malformed.
pub fn assemble<'a>(
    last: &[u8; 256],
    all: impl Iterator<Item = &'a [u8; 256]> + Clone,
) -> Option<Result<SaMad, u32>> {
    let (count @ 2.., true) = segment(last)? else { return None };
    let mut whole = Vec::new();
    for number in 1..count {
        let is_next = |mad: &&[u8; 256]| mad[3] == last[3] && segment(mad) == Some((number, false));
        let Some(mad) = all.clone().find(is_next) else { return Some(Err(number)) };
        whole.extend(&mad[if number == 1 { 0 } else { HEADERS }..]);
    }
    // The last segment gives the length of its own payload, as Linux's `get_mad_len` reads it.
    let payload = u32::from_be_bytes(*last[32..].first_chunk()?) as usize;
    whole.extend(last[HEADERS..].iter().take(payload.saturating_sub(SA_HEADER)));
    SaMad::parse(&whole).ok().map(Ok)
}
