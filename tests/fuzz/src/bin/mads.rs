//! A MAD that parses is the same after a round trip.

#![no_main]

use ibcm_mad::cm::{CmMad, IpHeader};
use ibcm_mad::sa::SaMad;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(parsed) = CmMad::parse(bytes) {
        assert_eq!(CmMad::parse(&parsed.encode()), Ok(parsed));
    }
    if let Ok(parsed) = SaMad::parse(bytes) {
        assert_eq!(SaMad::parse(&parsed.encode()), Ok(parsed));
    }
    if let Ok((_, rest)) = IpHeader::parse(bytes) {
        assert_eq!(rest, &bytes[36..]);
    }
});
