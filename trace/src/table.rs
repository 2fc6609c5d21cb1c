//! Reassembles an SA's answer that came in several RMPP segments. The kernel does this for a live
//! port, but a capture of the wire has the segments.

use ibcm_mad::sa::SaMad;

/// The headers that each segment repeats, and the part of them that counts as RMPP's payload.
pub const HEADERS: usize = 56;
const SA_HEADER: usize = 20;

/// The RMPP header, which follows the common one. Its types and flags are Linux's
/// `IB_MGMT_RMPP_TYPE_*` and `IB_MGMT_RMPP_FLAG_*`.
pub struct Rmpp {
    pub kind: u8,
    flags: u8,
    /// Counts from 1.
    pub segment: u32,
    /// In the last segment, the length of its own payload, as Linux's `get_mad_len` reads it.
    payload: usize,
}

impl Rmpp {
    pub const DATA: u8 = 1;
    pub const ACK: u8 = 2;
    pub const STOP: u8 = 3;
    pub const ABORT: u8 = 4;
    const ACTIVE: u8 = 1;
    const FIRST: u8 = 2;
    const LAST: u8 = 4;

    /// The header of an SA's MAD that takes part in a transfer.
    pub fn of(bytes: &[u8; 256]) -> Option<Self> {
        let [_, kind, flags, _, a, b, c, d, e, f, g, h] = *bytes[24..].first_chunk()?;
        let [segment, payload] = [[a, b, c, d], [e, f, g, h]].map(u32::from_be_bytes);
        let header = Self { kind, flags, segment, payload: payload as usize };
        (bytes[1] == ibcm_mad::sa::CLASS && flags & Self::ACTIVE != 0).then_some(header)
    }

    /// The length of the whole answer, if this segment is all of it.
    pub fn whole_length(&self) -> Option<usize> {
        let is_whole = !self.flags & (Self::FIRST | Self::LAST) == 0;
        self.payload
            .checked_sub(SA_HEADER)
            .filter(|_| is_whole)
            .map(|it| it.saturating_add(HEADERS))
    }
}

/// The number of an RMPP data segment, and whether it is the last.
pub fn segment(bytes: &[u8; 256]) -> Option<(u32, bool)> {
    let header = Rmpp::of(bytes).filter(|it| it.kind == Rmpp::DATA)?;
    Some((header.segment, header.flags & Rmpp::LAST != 0))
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
    let records = Rmpp::of(last)?.payload.saturating_sub(SA_HEADER);
    whole.extend(last[HEADERS..].iter().take(records));
    SaMad::parse(&whole).ok().map(Ok)
}
