//! Which packets were lost between two capture points.
//!
//! A packet that fewer points have seen than the rest of its conversation was lost on the way,
//! unless a capture has a gap: it began late, ended early, or dropped frames.

use ibcm_mad::cm::{Answered, Message};
use ibcm_mad::port::Direction;

use crate::content::Content;
use crate::conversation::Entry;

/// Whether `later` can only have been sent after `message` arrived.
fn proves_arrival(message: &Content, later: &Content) -> bool {
    let (Some(message), Some(later)) = (message.message(), later.message()) else {
        return matches!(message, Content::Sa(mad) if !mad.method.is_response());
    };
    match (message, later) {
        (Message::Request(_), Message::Reject(reject)) => reject.answered == Answered::Request,
        (Message::Request(_), Message::Reply(_) | Message::Mra(_))
        | (Message::Reply(_), Message::Rtu(_) | Message::DisconnectRequest(_))
        | (Message::DisconnectRequest(_), Message::DisconnectReply(_))
        | (Message::SidrRequest(_), Message::SidrReply(_))
        | (Message::LoadAlternatePath(_), Message::AlternatePathResponse(_)) => true,
        _ => false,
    }
}

/// For each entry, whether it was lost. `None` if the capture cannot tell.
pub fn find(entries: &[Entry], contents: &[Content]) -> Option<Vec<bool>> {
    let other_files = |entry: &Entry| usize::from(entry.captured.observation.other_files);
    let others = entries.iter().map(|entry| entry.also_at.len()).max().filter(|most| *most > 0);
    let others = others.or(entries.iter().any(|entry| other_files(entry) > 0).then_some(1))?;
    let mut is_lost: Vec<bool> = entries.iter().map(|entry| entry.also_at.len() < others).collect();
    let mut has_arrived = vec![false; entries.len()];
    let message = |at: usize| entries[at].repeats.map_or(at, usize::from);
    (0..entries.len()).for_each(|at| has_arrived[message(at)] |= !is_lost[at]);

    // A packet that seems lost but is known to have arrived shows a gap in a capture.
    let shows_gap = |at: usize| {
        let mut of_peer =
            entries.iter().zip(contents).filter(|(it, _)| it.side != entries[at].side);
        entries[at].captured.observation.direction == Some(Direction::Received)
            || !has_arrived[message(at)] && of_peer.any(|(_, it)| proves_arrival(&contents[at], it))
    };
    let gaps: Vec<usize> = (0..entries.len()).filter(|at| is_lost[*at] && shows_gap(*at)).collect();
    // Both captures ran from the first packet that they share to the last.
    let start = is_lost.iter().position(|lost| !lost).unwrap_or(entries.len());
    let end = is_lost.iter().rposition(|lost| !lost).map_or(0, |last| last + 1);
    for gap in gaps {
        match gap {
            _ if gap < start => is_lost[..start].fill(false),
            _ if gap >= end => is_lost[end..].fill(false),
            _ => return None,
        }
    }
    // After the last shared packet, a message that was sent once may only have missed the end of
    // the other capture.
    for at in end..entries.len() {
        let is_resent =
            entries[at].repeats.is_some() || entries.iter().any(|it| it.repeats == Some(at as u16));
        is_lost[at] &= is_resent || other_files(&entries[at]) > 0;
    }
    Some(is_lost)
}
