//! A hosts file is read, or refused in words that are safe to print.

#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Err((_, fault)) = ibcm_host::addr::Hosts::parse(text) {
        assert!(!fault.contains(char::is_control));
    }
});
