//! PSN arithmetic. The requester and the responder count packets in 64 bits, so that they can
//! compare the counts directly. Only the 24-bit PSN on the wire wraps.

use ibcm_mad::Psn;

const SPAN: u64 = Psn::MASK as u64 + 1;

/// The count that a queue pair starts from, with room below it for duplicates.
pub fn starting_at(psn: Psn) -> u64 {
    SPAN + u64::from(psn.0 & Psn::MASK)
}

/// The count nearest to `near` whose low bits are `psn`.
pub fn widen(psn: Psn, near: u64) -> u64 {
    let ahead = u64::from(psn.0).wrapping_sub(near) % SPAN;
    if ahead < SPAN / 2 { near + ahead } else { near + ahead - SPAN }
}

/// How many PSNs a message takes.
pub fn packets(length: u32, mtu: u32) -> u64 {
    length.div_ceil(mtu).max(1).into()
}
