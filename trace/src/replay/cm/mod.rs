//! Replays a connection, with one `ibcm_cm_core::Endpoint` in the place of each host.
//!
//! A capture does not show which messages arrived. So each message is held back until its
//! receiver's next frame needs it, and those that no frame needed are delivered at the end.

mod calls;
mod checks;
mod handshake;
mod side;

use std::time::Instant;

use ibcm_mad::cm::{Message, RejectReason};

use self::handshake::{CmFrame, Handshake};
use self::side::Side;
use crate::replay::report::{Gaps, Outcome, Stop};

pub(crate) fn play(start: Instant, frames: &[CmFrame], gaps: &mut Gaps) -> Outcome {
    let Message::Request(request) = &frames[0].mad.message else {
        play_disconnects(start, frames, gaps)?;
        return Err(Stop::begins_late(frames[0].name()));
    };
    let reply = frames.iter().find_map(|frame| match &frame.mad.message {
        Message::Reply(reply) => Some(reply),
        _ => None,
    });
    let handshake = Some(Handshake { request, reply });
    let mut sides = [false, true].map(|active| Side::new(start, active, handshake));
    for (at, frame) in frames.iter().enumerate() {
        check_playable(&frames[..at], frame)?;
        sides[usize::from(frame.from_initiator)].send(frame, gaps)?;
        sides[usize::from(!frame.from_initiator)].expect(frame);
    }
    sides.iter_mut().try_for_each(Side::receive_the_rest)?;
    unanswered(frames).map_or(Ok(()), |name| Err(Stop::ends_early(name)))
}

/// Plays a connection whose handshake is not in the trace. A DREQ for an unknown connection still
/// gets a DREP, as in Linux's `cm_dreq_handler`.
fn play_disconnects(start: Instant, frames: &[CmFrame], gaps: &mut Gaps) -> Outcome {
    let mut sides = [false, true].map(|active| Side::new(start, active, None));
    let mut is_asked = [false; 2];
    for frame in frames {
        let from = usize::from(frame.from_initiator);
        match frame.mad.message {
            Message::DisconnectRequest(_) => {
                sides[1 - from].expect(frame);
                is_asked[1 - from] = true;
            }
            Message::DisconnectReply(_) if is_asked[from] => sides[from].send(frame, gaps)?,
            _ => {}
        }
    }
    Ok(())
}

/// Stops the replay if `frame` depends on something that is not in the trace.
fn check_playable(before: &[CmFrame], frame: &CmFrame) -> Outcome {
    let is_stale = |frame: &CmFrame| match &frame.mad.message {
        Message::Reject(reject) => reject.reason == RejectReason::StaleConnection,
        _ => false,
    };
    let has = |name| before.iter().any(|earlier| earlier.name() == name);
    if has("REP") && is_stale(frame) {
        return Err(Stop::unsupported(frame.number, "this REJ is about an earlier connection"));
    }
    let needed = match frame.name() {
        "DREQ" | "LAP" if frame.from_initiator => "RTU",
        "RTU" | "DREQ" | "LAP" => "REP",
        "DREP" => "DREQ",
        "APR" => "LAP",
        _ => return Ok(()),
    };
    // After a REJ, a missing step of the handshake is no gap in the capture. When two DREQs cross,
    // each DREP needs the other side's DREQ.
    let is_needed = |earlier: &CmFrame| {
        earlier.name() == needed
            && (needed != "DREQ" || earlier.from_initiator != frame.from_initiator)
    };
    if before.iter().any(is_needed) || has("REJ") {
        return Ok(());
    }
    Err(Stop::Partial(format!("the trace lacks the {needed} before frame {}", frame.number)))
}

/// The message, if any, whose answer the trace ends without.
fn unanswered(frames: &[CmFrame]) -> Option<&'static str> {
    let has = |names: &[&str]| frames.iter().any(|frame| names.contains(&frame.name()));
    let answers: [(_, &[_]); 4] = [
        ("REQ", &["REP", "REJ"]),
        ("REP", &["RTU", "REJ", "DREQ"]),
        ("LAP", &["APR", "DREQ"]),
        ("DREQ", &["DREP"]),
    ];
    answers.into_iter().find(|(name, answers)| has(&[name]) && !has(answers)).map(|(name, _)| name)
}
