//! Any file is read, merged with itself, diagnosed and replayed to its end.

#![no_main]

use std::time::Instant;

use ibcm_trace::{Conversations, Merged, Reader, replay};

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let Ok(reader) = Reader::new(file) else { return };
    assert!(reader.flatten().map(|mad| mad.frame).is_sorted());
    let copies = std::iter::repeat_with(|| Reader::new(file)).take(1 + file.len() % 2);
    let mut conversations = Conversations::default();
    for mad in Merged::new(copies.flatten().collect()).flatten() {
        _ = conversations.push(&mad).map(|it| it.last_as_json().to_string());
    }
    for conversation in conversations.into_rest() {
        let (diagnosis, mut ladder) = (conversation.diagnose(), String::new());
        diagnosis.draw(&mut ladder, false);
        assert!(ladder.is_ascii());
        assert!(diagnosis.findings().iter().all(|finding| finding.text.is_ascii()));
        replay::play(Instant::now(), &conversation);
    }
});
