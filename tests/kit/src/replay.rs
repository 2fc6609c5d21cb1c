//! Reads a capture, replays it with `ibcm-trace`, and checks that the replay notices a corrupted
//! field.

use std::fs::File;
use std::path::Path;
use std::time::Instant;

use ibcm_mad::cm::CmMad;
use ibcm_trace::replay::{self, Verdict};
use ibcm_trace::{Captured, Conversation, Conversations, Reader};

/// The MADs of a capture.
pub fn read(path: &Path) -> Vec<Captured> {
    Reader::new(File::open(path).unwrap()).unwrap().map(Result::unwrap).collect()
}

/// The conversations of these MADs.
pub fn group(mads: &[Captured]) -> Vec<Conversation> {
    let mut conversations = Conversations::default();
    mads.iter().for_each(|mad| _ = conversations.push(mad));
    conversations.into_rest().collect()
}

/// Replays the MADs, and gives the verdict on each conversation.
pub fn verdicts(mads: &[Captured]) -> Vec<Verdict> {
    let conversations = group(mads);
    conversations.iter().filter_map(|it| Some(replay::play(Instant::now(), it)?.verdict)).collect()
}

/// The frame and field of the first difference.
pub fn difference(mads: &[Captured]) -> Option<(u64, String)> {
    let differences = verdicts(mads).into_iter().filter_map(|verdict| match verdict {
        Verdict::Differs(difference) => Some((difference.frame, difference.field)),
        _ => None,
    });
    differences.min()
}

/// Corrupts, one at a time, each QPN and comm ID that must repeat an earlier message's, and asserts
/// that the replay reports that frame and field. Returns the number of fields tried.
pub fn assert_corruptions_fail(mads: &[Captured]) -> usize {
    let mut count = 0;
    for (at, captured) in mads.iter().enumerate() {
        // Each field, and the offset of its last byte.
        let [sender, receiver, qpn] =
            [("sender_comm_id", 27), ("receiver_comm_id", 31), ("receiver_qpn", 34)];
        let fields = match CmMad::parse(&captured.bytes).map(|mad| mad.message.name()) {
            Ok("REP") => vec![receiver],
            Ok("RTU" | "DREP") => vec![sender, receiver],
            Ok("DREQ") => vec![sender, receiver, qpn],
            _ => continue,
        };
        for (field, offset) in fields {
            // Linux's IDs count up, so the small changes name a neighbouring connection.
            for change in [1, 2, 3, 0x80] {
                let mut wrong = mads.to_vec();
                wrong[at].bytes[offset] ^= change;
                assert_eq!(difference(&wrong), Some((captured.frame, field.into())), "{change}");
            }
            count += 1;
        }
    }
    count
}
