//! The soft device's headers are the same after a round trip.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| ibcm_softroce::check_round_trip(bytes));
