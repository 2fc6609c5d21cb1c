//! The MADs of one connection, lookup or query.
//!
//! `grouping` decides which conversation a MAD belongs to. The conversation then works out which
//! side sent it, and whether it is new, a resend, or a packet already seen at another capture
//! point.

use arrayvec::ArrayVec;
use ibcm_mad::CommId;
use ibcm_mad::cm::{Answered, Message};

use crate::content::{Content, Header};
use crate::{Captured, Endpoint, table};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Connection,
    Lookup,
    Query,
    /// A Report from the SA. Unlike in a query, the SA chooses the transaction ID.
    Report,
    /// MADs of this management class that are malformed, or neither CM nor SA.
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

/// One packet.
pub(crate) struct Entry {
    /// Where it was seen first.
    pub captured: Captured,
    /// The other points at which it was seen.
    pub also_at: ArrayVec<u32, 3>,
    /// One host has recorded sending it, and another receiving it.
    pub is_at_both_hosts: bool,
    /// Who sent it: 0 for the end that began, 1 for the other.
    pub side: usize,
    /// For a resend, the index of the first entry with the same message.
    pub repeats: Option<u16>,
}

impl Entry {
    /// Whether this entry has the same message from the same side. The transaction ID is left out,
    /// as each copy of a CM message may have its own.
    fn says_the_same(&self, side: usize, bytes: &[u8; 256]) -> bool {
        let own = &self.captured.bytes;
        self.side == side
            && own[16..24] == bytes[16..24]
            && own[..8] == bytes[..8]
            && own[24..] == bytes[24..]
    }
}

/// One connection, SIDR lookup or SA query, or as much of it as the capture holds.
pub struct Conversation {
    pub(crate) number: u64,
    pub(crate) kind: Kind,
    pub(crate) ends: [Endpoint; 2],
    /// Each side's comm ID, as first seen.
    pub(crate) ids: [Option<CommId>; 2],
    pub(crate) entries: Vec<Entry>,
    /// Whether it has had its last message, so that only resends can follow.
    pub(crate) is_over: bool,
    /// Whether it was finished before its end, to bound memory.
    pub(crate) is_cut: bool,
    /// After a refusal for lack of a listener, the conversation in which the same request was
    /// answered in ibcm's own class version. A lookup keeps its IDs, so there it is this one.
    pub(crate) continued_as: Option<u64>,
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
    /// The most MADs in one conversation. This is far more than all resends together, and bounds
    /// the work that one conversation can cause.
    pub(crate) const MAX_ENTRIES: usize = 1024;
    /// Those of a connection in which nothing is resent. Each conversation starts with room for them.
    pub(crate) const USUAL_ENTRIES: usize = 5;

    pub(crate) fn new(number: u64, first: &Captured, content: &Content) -> Self {
        let header = Header::of(&first.bytes);
        let mut ends = [first.source, first.destination];
        ends.rotate_left(usual_side(&header, content).unwrap_or(0));
        Self {
            number,
            kind: Kind::of(&header, content),
            ends,
            ids: [None; 2],
            entries: Vec::with_capacity(Self::USUAL_ENTRIES),
            is_over: false,
            is_cut: false,
            continued_as: None,
        }
    }

    /// The conversation's number. They count from 1, in the order of their first MADs.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// Its MADs, each packet once. They are in the order of time once it is finished.
    pub fn mads(&self) -> impl Iterator<Item = &Captured> + Clone {
        self.entries.iter().map(|entry| &entry.captured)
    }

    /// The meaning of an entry. A table's last segment stands for the whole table.
    pub(crate) fn content(&self, entry: &Entry) -> Content {
        let bytes = &entry.captured.bytes;
        let is_first_end = || {
            let first =
                self.mads().find(|mad| matches!(table::segment(&mad.bytes), Some((2.., true))));
            first.is_some_and(|first| std::ptr::eq(first, &entry.captured))
        };
        match table::segment(bytes) {
            Some((segment @ 2.., true)) if is_first_end() => {
                let whole = table::assemble(bytes, self.mads().map(|mad| &mad.bytes));
                Content::Transfer { name: "RMPP_DATA", segment, whole }
            }
            _ => Content::of(bytes),
        }
    }

    pub(crate) fn was_disconnected(&self) -> bool {
        self.mads().any(|mad| Content::of(&mad.bytes).name() == "DREP")
    }

    /// Puts the entries in the order of time, which files that were joined need not have.
    pub(crate) fn sort(&mut self) {
        if self.mads().is_sorted_by_key(|mad| mad.time) {
            return;
        }
        let mut entries = std::mem::take(&mut self.entries);
        entries.sort_by_key(|entry| entry.captured.time);
        let first = &entries[0].captured;
        *self = Self {
            is_cut: self.is_cut,
            continued_as: self.continued_as,
            ..Self::new(self.number, first, &Content::of(&first.bytes))
        };
        for Entry { captured, also_at, is_at_both_hosts, .. } in entries {
            let entry = self.add(&captured, &Content::of(&captured.bytes));
            (entry.also_at, entry.is_at_both_hosts) = (also_at, is_at_both_hosts);
        }
    }

    /// Returns whether the conversation has this very packet already. If so, it records that
    /// another capture point has seen the packet.
    pub(crate) fn recognise(&mut self, captured: &Captured, content: &Content) -> bool {
        let point = captured.observation.point;
        // Most messages are the first of their kind. Byte 17 is the low byte of the attribute ID.
        if self.mads().all(|mad| mad.bytes[17] != captured.bytes[17]) {
            return false;
        }
        let side = self.side_of(captured, content);
        // The latest copy is the likeliest, as an earlier one that is still unseen was lost.
        let known = self.entries.iter_mut().rev().find(|entry| {
            let first = entry.captured.observation.point;
            let is_new =
                first != 0 && ![0, first].contains(&point) && !entry.also_at.contains(&point);
            entry.captured.is_same_packet(captured, is_new)
                && entry.says_the_same(side, &captured.bytes)
        });
        let Some(entry) = known else { return false };
        let directions = entry.captured.observation.direction.zip(captured.observation.direction);
        entry.is_at_both_hosts |= directions.is_some_and(|(one, other)| one != other);
        // Beyond four points, a packet counts as seen everywhere.
        _ = entry.also_at.try_push(point);
        true
    }

    /// The side that sent a MAD. On loopback and in a hex dump both ends have the same address, so
    /// the message's type and comm IDs must decide.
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

    pub(crate) fn add(&mut self, captured: &Captured, content: &Content) -> &mut Entry {
        let side = self.side_of(captured, content);
        let is_same = |entry: &Entry| entry.says_the_same(side, &captured.bytes);
        let repeats = self.entries.iter().position(is_same).map(|index| index as u16);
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
            None => {
                let has_more = matches!(table::segment(&captured.bytes), Some((_, false)));
                self.is_over |= side == 1 && !has_more || matches!(self.kind, Kind::Other(_));
            }
        }
        self.entries.push(Entry {
            captured: captured.clone(),
            also_at: ArrayVec::new(),
            is_at_both_hosts: false,
            side,
            repeats,
        });
        self.entries.last_mut().expect("it has just been pushed")
    }
}
