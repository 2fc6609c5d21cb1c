//! Sorting MADs into conversations, and within each to a side.
//!
//! One matching ID is enough, so that a MAD with a wrong ID is compared, and not taken for the
//! remnant of some other conversation.

use std::collections::HashMap;
use std::time::Duration;

use ibcm_mad::CommId;
use ibcm_mad::cm::{self, Answered, CmMad, Message};
use ibcm_mad::sa::{self, SaMad};

use crate::replay::Protocol;
use crate::replay::choices::low_half;
use crate::replay::compare::Location;
use crate::{Captured, Endpoint};

/// Far more than all resends together. It bounds the work that one conversation can cause.
const MAX_MADS: usize = 1024;

pub(crate) struct Frame<M> {
    pub number: u64,
    pub time: Duration,
    /// It comes from the end that sent the conversation's first frame.
    pub from_initiator: bool,
    pub mad: M,
}

impl Frame<CmMad> {
    pub fn name(&self) -> &'static str {
        self.mad.message.name()
    }

    pub fn location(&self) -> Location {
        Location { frame: self.number, message: self.name().into() }
    }
}

pub(crate) enum Mads {
    Cm(Vec<Frame<CmMad>>),
    Sidr(Vec<Frame<CmMad>>),
    Sa(Vec<Frame<SaMad>>),
    Unreadable(Protocol, String),
}

pub(crate) struct Conversation {
    pub first_frame: u64,
    pub source: Endpoint,
    pub destination: Endpoint,
    pub count: usize,
    /// The first frame that was not kept.
    pub cut_at: Option<u64>,
    pub mads: Mads,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Identifier {
    Transaction(u32),
    /// A comm ID or request ID, and who chose it.
    Id(Endpoint, u32),
}

type Key = (Protocol, [Endpoint; 2], Identifier);

#[derive(Default)]
pub(crate) struct Conversations {
    pub all: Vec<Conversation>,
    by_identifier: HashMap<Key, usize>,
}

fn key(protocol: Protocol, captured: &Captured, name: Identifier) -> Key {
    let Captured { source, destination, .. } = *captured;
    (protocol, [source.min(destination), source.max(destination)], name)
}

/// The sender's ID and the receiver's, 0 where the message has none.
fn ids(message: &Message) -> [CommId; 2] {
    message.comm_ids().map(|id| id.unwrap_or(CommId(0)))
}

impl Conversations {
    pub fn add(&mut self, captured: &Captured) {
        let bytes = &captured.bytes;
        let (protocol, why) = match bytes[1] {
            cm::CLASS => match CmMad::parse(bytes) {
                Ok(mad) if mad.class_version == cm::CLASS_VERSION => {
                    return self.add_cm(captured, mad);
                }
                // As that port hands it to the state machines.
                Ok(mad) if mad.class_version == cm::BESIDE_KERNEL_VERSION => {
                    let mad = CmMad { class_version: cm::CLASS_VERSION, ..mad };
                    return self.add_cm(captured, mad);
                }
                Ok(mad) => (Protocol::Cm, format!("class version {}", mad.class_version)),
                Err(error) => (Protocol::Cm, error.to_string()),
            },
            sa::CLASS if is_rmpp_traffic(bytes) => {
                (Protocol::Sa, "RMPP is the kernel's work, beyond a first segment".into())
            }
            sa::CLASS => match SaMad::parse(bytes) {
                Ok(mad) => return self.add_sa(captured, mad),
                Err(error) => (Protocol::Sa, error.to_string()),
            },
            _ => return,
        };
        let index = self.open(captured, Mads::Unreadable(protocol, why));
        self.all[index].count = 1;
    }

    fn open(&mut self, captured: &Captured, mads: Mads) -> usize {
        let Captured { frame: first_frame, source, destination, .. } = *captured;
        self.all.push(Conversation {
            first_frame,
            source,
            destination,
            count: 0,
            cut_at: None,
            mads,
        });
        self.all.len() - 1
    }

    fn add_cm(&mut self, captured: &Captured, mad: CmMad) {
        let is_sidr = matches!(mad.message, Message::SidrRequest(_) | Message::SidrReply(_));
        let (protocol, empty) = match is_sidr {
            true => (Protocol::Sidr, Mads::Sidr(Vec::new())),
            false => (Protocol::Cm, Mads::Cm(Vec::new())),
        };
        let [sender, receiver] = ids(&mad.message);
        let named = |owner, id: CommId| (id.0 != 0).then_some(Identifier::Id(owner, id.0));
        let transaction = Some(Identifier::Transaction(low_half(mad.transaction_id)));
        let keys =
            [named(captured.destination, receiver), named(captured.source, sender), transaction]
                .map(|name| name.map(|name| key(protocol, captured, name)));
        let found = keys.map(|key| self.by_identifier.get(&key?).copied());
        // The conversation with the most of its IDs; in a tie, the last, which is the TID's.
        let votes = |index: &usize| found.iter().filter(|it| **it == Some(*index)).count();
        let known = found.into_iter().flatten().max_by_key(votes);
        let known = known.filter(|&index| self.all[index].goes_on_with(&mad));
        let index = known.unwrap_or_else(|| self.open(captured, empty));
        // Only a message that brings in an ID may take it from an older conversation.
        let brings = match mad.message {
            _ if known.is_none() => [true; 3],
            Message::Reply(_) | Message::Mra(_) => [false, true, false],
            Message::DisconnectRequest(_) | Message::LoadAlternatePath(_) => [false, false, true],
            _ => [false; 3],
        };
        let brought =
            keys.into_iter().zip(brings).filter_map(|(key, is_new)| key.filter(|_| is_new));
        self.by_identifier.extend(brought.map(|key| (key, index)));

        let conversation = &mut self.all[index];
        if conversation.has_room(captured.frame)
            && let Mads::Cm(frames) | Mads::Sidr(frames) = &mut conversation.mads
        {
            let from_initiator = match captured.source == captured.destination {
                true => is_from_initiator(frames, &mad.message),
                false => captured.source == conversation.source,
            };
            frames.push(Frame { number: captured.frame, time: captured.time, from_initiator, mad });
        }
    }

    fn add_sa(&mut self, captured: &Captured, mad: SaMad) {
        let is_request = !mad.method.is_response();
        let requester = if is_request { captured.source } else { captured.destination };
        let key =
            key(Protocol::Sa, captured, Identifier::Id(requester, low_half(mad.transaction_id)));
        let known = self.by_identifier.get(&key).copied().filter(|&index| {
            !is_request || matches!(&self.all[index].mads, Mads::Sa(frames) if frames[0].mad == mad)
        });
        let index = known.unwrap_or_else(|| self.open(captured, Mads::Sa(Vec::new())));
        self.by_identifier.insert(key, index);
        let conversation = &mut self.all[index];
        if conversation.has_room(captured.frame)
            && let Mads::Sa(frames) = &mut conversation.mads
        {
            let (number, time) = (captured.frame, captured.time);
            frames.push(Frame { number, time, from_initiator: is_request, mad });
        }
    }
}

impl Conversation {
    fn has_room(&mut self, frame: u64) -> bool {
        self.count += 1;
        if self.count > MAX_MADS {
            self.cut_at.get_or_insert(frame);
        }
        self.cut_at.is_none()
    }

    /// IDs are used again, so a request is new unless it is a repeat or the last is still open.
    fn goes_on_with(&self, mad: &CmMad) -> bool {
        let (Mads::Cm(frames) | Mads::Sidr(frames)) = &self.mads else { return false };
        let is_open = || frames.iter().all(|frame| ["REQ", "MRA"].contains(&frame.name()));
        match mad.message {
            Message::Request(_) if frames.iter().any(|frame| frame.name() == "DREP") => false,
            Message::Request(_) => frames[0].mad == *mad || frames[0].name() == "REQ" && is_open(),
            Message::SidrRequest(_) => frames[0].mad == *mad,
            _ => true,
        }
    }
}

/// Tells the sides apart where addresses do not, as on loopback and in a hex dump.
fn is_from_initiator(frames: &[Frame<CmMad>], message: &Message) -> bool {
    let Some(first) = frames.first() else { return true };
    let role = |message: &Message| match message {
        Message::Request(_) | Message::Rtu(_) | Message::SidrRequest(_) => Some(true),
        Message::Reply(_) | Message::SidrReply(_) => Some(false),
        Message::Reject(cm::Reject { answered, .. }) | Message::Mra(cm::Mra { answered, .. }) => {
            match answered {
                Answered::Request => Some(false),
                Answered::Reply => Some(true),
                _ => None,
            }
        }
        _ => None,
    };
    if let (Some(first), Some(this)) = (role(&first.mad.message), role(message)) {
        return first == this;
    }
    let [initiator, mut other] = ids(&first.mad.message);
    if let Some(reply) = frames.iter().find(|frame| !frame.from_initiator) {
        [other, _] = ids(&reply.mad.message);
    }
    let [sender, receiver] = ids(message);
    sender == initiator || receiver == other && receiver != initiator
}

/// An RMPP acknowledgement, or a later segment of a table.
fn is_rmpp_traffic(bytes: &[u8; 256]) -> bool {
    const DATA: u8 = 1;
    let (kind, is_active) = (bytes[25], bytes[26] & 1 != 0);
    let segment = u32::from_be_bytes([bytes[28], bytes[29], bytes[30], bytes[31]]);
    is_active && (kind > DATA || segment > 1)
}
