//! Reading any file ends, and its frames come in order.

#![no_main]

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    if let Ok(reader) = ibcm_trace::Reader::new(file) {
        assert!(reader.flatten().map(|mad| mad.frame).is_sorted());
    }
});
