//! A check that the packet parser and writer agree. The property tests and the fuzzer both call it.

use crate::packet::{Header, MAX_MTU, MAX_PACKET};

/// Parses a datagram, writes it again, and panics if the copy parses differently.
pub fn check_round_trip(datagram: &[u8]) {
    if let Some((header, data)) = Header::parse(datagram).filter(|(_, data)| data.len() <= MAX_MTU)
    {
        let mut buffer = [0; MAX_PACKET];
        let (ours, start) = header.emit(data.len(), &mut buffer);
        ours[start..][..data.len()].copy_from_slice(data);
        assert_eq!(Header::parse(ours), Some((header, data)));
    }
}
