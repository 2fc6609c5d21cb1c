//! Sorts MADs into conversations, in bounded memory.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use foldhash::HashMap;
use ibcm_mad::cm::Message;
use ibcm_sys::{Timer, TimerHeap};

use crate::content::{Content, Header};
use crate::conversation::Kind;
use crate::{Captured, Conversation, Endpoint, Time};

/// How long a conversation that is over awaits a resend: four of Linux's timeouts, and more.
const LINGER: Duration = Duration::from_secs(20);
/// The most MADs and keys held at once, which is some 40 MiB.
const CAPACITY: usize = 100_000;

/// A number that one end chose for its dealings with another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    kind: Kind,
    owner: Endpoint,
    peer: Endpoint,
    identifier: Identifier,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Identifier {
    CommId(u32),
    Transaction(u64),
    /// The kernel fills in the upper half after a program has recorded its request.
    TransactionLow(u32),
}

struct Open {
    conversation: Conversation,
    keys: Vec<Key>,
    linger_timer: Option<Timer>,
}

/// Groups MADs as they come.
///
/// A MAD belongs to a live conversation if it has its addresses, and its transaction ID or one of
/// its comm IDs. Of several, it belongs to the one with which it shares the most.
#[derive(Default)]
pub struct Conversations {
    count: u64,
    open: BTreeMap<u64, Box<Open>>,
    index: HashMap<Key, u64>,
    /// Those that are over, by the time of their last MAD.
    lingering: TimerHeap<u64, (Time, u64)>,
    used: usize,
    finished: VecDeque<Conversation>,
}

/// What a MAD can be recognised by, the most telling last.
fn keys(captured: &Captured, content: &Content) -> [Option<Key>; 4] {
    let header = Header::of(&captured.bytes);
    let kind = Kind::of(&header, content);
    let (source, destination) = (captured.source, captured.destination);
    let senders = |identifier| Key { kind, owner: source, peer: destination, identifier };
    let receivers = |identifier| Key { kind, owner: destination, peer: source, identifier };
    let transaction = Identifier::Transaction(header.transaction_id);
    let Some(message) = content.message() else {
        let requesters = |identifier| {
            if header.is_response() { receivers(identifier) } else { senders(identifier) }
        };
        let low = Identifier::TransactionLow(header.transaction_id as u32);
        return [None, None, Some(requesters(low)), Some(requesters(transaction))];
    };
    let (may_have_asked, may_answer) = match message {
        Message::Mra(_) | Message::Reject(_) => (true, true),
        Message::Reply(_)
        | Message::DisconnectReply(_)
        | Message::SidrReply(_)
        | Message::AlternatePathResponse(_) => (false, true),
        _ => (true, false),
    };
    let [sender, receiver] = message.comm_ids().map(|id| id.map(|id| Identifier::CommId(id.0)));
    [
        (may_have_asked && !(may_answer && source == destination)).then(|| senders(transaction)),
        may_answer.then(|| receivers(transaction)),
        sender.map(senders),
        receiver.map(receivers),
    ]
}

/// Whether it is a new request that uses an earlier one's numbers again.
fn starts_anew(earlier: &Conversation, captured: &Captured, content: &Content) -> bool {
    let first = &earlier.entries[0].captured;
    let is_new = match content {
        Content::Cm(mad) => {
            matches!(mad.message, Message::Request(_) | Message::SidrRequest(_))
                && earlier.is_over
                && (first.bytes[16..] != captured.bytes[16..]
                    || earlier.was_disconnected() && !is_lost_copy(first, captured))
        }
        Content::Transfer { .. } => false,
        _ => !Header::of(&captured.bytes).is_response() && first.bytes != captured.bytes,
    };
    // In files that were joined in the wrong order, a request comes after its answers.
    is_new && (captured.time >= first.time || Content::of(&first.bytes).name() == content.name())
}

/// Whether the same request, after the end of its connection, is rather a copy that only one of
/// two capture points has seen: a new connection has a new transaction ID.
fn is_lost_copy(first: &Captured, again: &Captured) -> bool {
    let [one, other] = [first, again].map(|mad| mad.observation);
    first.bytes[12..16] == again.bytes[12..16]
        && (one.point != other.point || one.packet_id != other.packet_id)
}

impl Conversations {
    /// Takes the next MAD, and gives the conversation that it is now the last of. Gives `None` for
    /// a packet that has already been seen at another point.
    pub fn push(&mut self, captured: &Captured) -> Option<&Conversation> {
        self.finish_before(captured.time - LINGER);
        self.make_room();
        let content = Content::of(&captured.bytes);
        let keys = keys(captured, &content);
        let owners = keys.map(|key| self.index.get(&key?).copied());
        let votes = |number: &u64| owners.iter().filter(|owner| **owner == Some(*number)).count();
        let best = owners.into_iter().flatten().max_by_key(votes);
        let mut number = None;
        if let Some(open) = best.and_then(|best| self.open.get_mut(&best)) {
            let known = &mut open.conversation;
            if known.recognise(captured, &content) {
                return None;
            }
            number = best.filter(|_| !starts_anew(known, captured, &content));
            if known.entries.len() == Conversation::MAX_ENTRIES {
                let full = known.number;
                self.finish(full, true);
                return self.push(captured);
            }
        }
        let number = number.unwrap_or_else(|| {
            self.count += 1;
            self.count
        });
        let open = self.open.entry(number).or_insert_with(|| {
            let conversation = Conversation::new(number, captured, &content);
            Box::new(Open { conversation, keys: Vec::new(), linger_timer: None })
        });

        // A wrong ID must not take another conversation's key from it.
        let is_first = open.conversation.entries.is_empty();
        for (key, owner) in keys.into_iter().zip(owners) {
            if let Some(key) = key.filter(|_| owner.is_none() || is_first) {
                self.index.insert(key, number);
                open.keys.push(key);
                self.used += 1;
            }
        }
        let conversation = &mut open.conversation;
        conversation.add(captured, &content);
        self.used += 1;
        let since = conversation.is_over.then_some((captured.time, number));
        self.lingering.set(&mut open.linger_timer, since, number);
        Some(conversation)
    }

    fn make_room(&mut self) {
        while self.used > CAPACITY {
            let over = self.lingering.first().map(|(_, number)| number);
            let Some(number) = over.or(self.open.keys().next().copied()) else { return };
            self.finish(number, true);
        }
    }

    fn finish_before(&mut self, time: Time) {
        while let Some((_, number)) = self.lingering.first().filter(|((last, _), _)| *last < time) {
            self.finish(number, false);
        }
    }

    fn finish(&mut self, number: u64, is_early: bool) {
        let Some(open) = self.open.remove(&number) else { return };
        let Open { mut conversation, keys, mut linger_timer } = *open;
        self.used -= keys.len() + conversation.entries.len();
        for key in keys {
            if let Some(other) = self.index.remove(&key).filter(|owner| *owner != number) {
                self.index.insert(key, other);
            }
        }
        self.lingering.stop(&mut linger_timer);
        conversation.is_cut = is_early && !conversation.is_over;
        conversation.sort();
        self.finished.push_back(conversation);
    }

    /// Stops awaiting resends in the conversations that are over.
    pub fn finish_those_over(&mut self) {
        self.finish_before(Time(i64::MAX));
    }

    /// One that may still take MADs.
    pub fn get(&self, number: u64) -> Option<&Conversation> {
        self.open.get(&number).map(|open| &open.conversation)
    }

    /// The next that takes no more MADs. Take them all after each [`push`](Self::push).
    pub fn pop_finished(&mut self) -> Option<Conversation> {
        self.finished.pop_front()
    }

    /// All that are left at the capture's end.
    pub fn into_rest(self) -> impl Iterator<Item = Conversation> {
        self.finished.into_iter().chain(self.open.into_values().map(|mut open| {
            open.conversation.sort();
            open.conversation
        }))
    }
}
