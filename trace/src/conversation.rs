//! The MADs of one connection, lookup or query.

use ibcm_mad::CommId;
use ibcm_mad::cm::{Answered, Message};

use crate::content::{Content, Header};
use crate::{Captured, Endpoint};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Connection,
    Lookup,
    Query,
    /// The SA asks, and so chooses the transaction ID.
    Report,
    /// Of this management class.
    Other(u8),
}

impl Kind {
    pub fn of(header: &Header, content: &Content) -> Self {
        match content {
            Content::Cm(mad) => match mad.message {
                Message::SidrRequest(_) | Message::SidrReply(_) => Self::Lookup,
                _ => Self::Connection,
            },
            Content::Sa(_) if header.method & 0x7f == 6 => Self::Report,
            Content::Sa(_) | Content::Transfer { .. } => Self::Query,
            Content::Foreign | Content::Malformed(_) => Self::Other(header.class),
        }
    }
}

pub(crate) struct Entry {
    pub captured: Captured,
    /// Who sent it: 0 for the end that began, 1 for the other.
    pub side: usize,
    /// The first entry that said the same.
    pub repeats: Option<u8>,
}

/// One connection, SIDR lookup or SA query, or as much of it as the capture holds.
pub struct Conversation {
    pub(crate) number: u64,
    pub(crate) kind: Kind,
    pub(crate) ends: [Endpoint; 2],
    /// Each side's, as first seen.
    pub(crate) ids: [Option<CommId>; 2],
    pub(crate) entries: Vec<Entry>,
    /// Only resends can follow.
    pub(crate) is_over: bool,
    /// Handed out before its end, to bound memory.
    pub(crate) is_cut: bool,
}

/// The side that sends such a message, if only one does.
fn usual_side(header: &Header, content: &Content) -> Option<usize> {
    let of_answer = |answered| match answered {
        Answered::Request => Some(1),
        Answered::Reply => Some(0),
        _ => None,
    };
    match content.message() {
        Some(Message::Request(_) | Message::Rtu(_) | Message::SidrRequest(_)) => Some(0),
        Some(Message::Reply(_) | Message::SidrReply(_)) => Some(1),
        Some(Message::Mra(mra)) => of_answer(mra.answered),
        Some(Message::Reject(reject)) => of_answer(reject.answered),
        Some(_) => None,
        None => Some(header.is_response().into()),
    }
}

impl Conversation {
    /// An entry names the one that it repeats in a byte.
    pub(crate) const MAX_ENTRIES: usize = 256;

    pub(crate) fn new(number: u64, first: &Captured, content: &Content) -> Self {
        let header = Header::of(&first.bytes);
        let mut ends = [first.source, first.destination];
        ends.rotate_left(usual_side(&header, content).unwrap_or(0));
        Self {
            number,
            kind: Kind::of(&header, content),
            ends,
            ids: [None; 2],
            entries: Vec::with_capacity(1),
            is_over: false,
            is_cut: false,
        }
    }

    /// From 1, in the order of their first MADs.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// Its MADs, in the capture's order.
    pub fn mads(&self) -> impl Iterator<Item = &Captured> {
        self.entries.iter().map(|entry| &entry.captured)
    }

    pub(crate) fn contents(&self) -> Vec<Content> {
        self.mads().map(|mad| Content::of(&mad.bytes)).collect()
    }

    pub(crate) fn was_disconnected(&self) -> bool {
        let is_end = |it: &Content| matches!(it.message(), Some(Message::DisconnectReply(_)));
        self.contents().iter().any(is_end)
    }

    /// On loopback and in a hex dump both ends look alike, and only the message tells.
    fn side_of(&self, captured: &Captured, content: &Content) -> usize {
        if self.ends[0] != self.ends[1] {
            return (captured.source != self.ends[0]).into();
        }
        usual_side(&Header::of(&captured.bytes), content).unwrap_or_else(|| {
            let [sender, receiver] = content.message().map_or([None; 2], Message::comm_ids);
            let is = |id: Option<CommId>, side: usize| id.is_some() && id == self.ids[side];
            let fits = |side| u8::from(is(sender, side)) + u8::from(is(receiver, 1 - side));
            let is_answer = matches!(
                content.message(),
                Some(Message::DisconnectReply(_) | Message::AlternatePathResponse(_))
            );
            match self.entries.last() {
                Some(last) if fits(0) == fits(1) && is_answer => 1 - last.side,
                _ => (fits(1) > fits(0)).into(),
            }
        })
    }

    pub(crate) fn add(&mut self, captured: &Captured, content: &Content) {
        let side = self.side_of(captured, content);
        // Each copy of a CM message may get a transaction ID of its own.
        let is_same = |entry: &Entry| {
            let (earlier, now) = (&entry.captured.bytes, &captured.bytes);
            entry.side == side
                && earlier[16..24] == now[16..24]
                && earlier[..8] == now[..8]
                && earlier[24..] == now[24..]
        };
        let repeats = self.entries.iter().position(is_same).map(|index| index as u8);
        match content.message() {
            Some(message) => {
                let [sender, receiver] = message.comm_ids();
                self.ids[side] = self.ids[side].or(sender);
                self.ids[1 - side] = self.ids[1 - side].or(receiver);
                self.is_over = match message {
                    Message::Reject(_) | Message::DisconnectReply(_) | Message::SidrReply(_) => {
                        true
                    }
                    // A resent REQ can be accepted where the first was refused.
                    Message::Reply(_) if repeats.is_none() => false,
                    _ => self.is_over,
                };
            }
            None => self.is_over |= side == 1 || matches!(self.kind, Kind::Other(_)),
        }
        if self.kind == Kind::Connection && self.entries.len() == 1 {
            // Room for the rest of a usual connection; a flood of REQs takes none.
            self.entries.reserve_exact(4);
        }
        self.entries.push(Entry { captured: captured.clone(), side, repeats });
    }
}
