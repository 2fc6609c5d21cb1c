//! Sorts MADs into conversations, in bounded memory.
//!
//! Each MAD has up to four keys, made from its addresses, transaction ID and comm IDs, and an index
//! maps keys to open conversations. A conversation that is over stays open for a while, since a
//! resend or another capture point's copy may still come.

use std::collections::{BTreeMap, VecDeque};
use std::hash::BuildHasher;
use std::time::Duration;

use foldhash::HashMap;
use foldhash::quality::RandomState;
use ibcm_mad::cm::{Answered, BESIDE_KERNEL_VERSION, Message, RejectReason, SidrStatus};
use ibcm_sys::{Timer, TimerHeap};
use slab::Slab;
use smallvec::SmallVec;

use crate::content::{Content, Header};
use crate::conversation::Kind;
use crate::{Captured, Conversation, Time};

/// How long a conversation that is over awaits a resend: four of Linux's timeouts, and more.
const LINGER: Duration = Duration::from_secs(20);
/// The most MADs and keys held at once, which is some 40 MiB.
const CAPACITY: usize = 100_000;

/// A randomly seeded hash of an ID, of the end that chose it, and of that end's peer. Storing only
/// the hash keeps the index small enough for the processor's cache.
type Key = u64;

#[derive(Clone, Copy)]
enum Identifier {
    CommId,
    Transaction,
    /// The low half of a transaction ID. Linux's `ib_umad_write` replaces the upper half after a
    /// program has recorded its request.
    TransactionLow,
}

struct Open {
    conversation: Conversation,
    keys: SmallVec<[Key; 4]>,
    linger_timer: Option<Timer>,
}

/// Groups MADs as they come.
///
/// A MAD belongs to a live conversation if it has its addresses, and its transaction ID or one of
/// its comm IDs. Of several, it belongs to the one with which it shares the most.
#[derive(Default)]
pub struct Conversations {
    count: u64,
    open: Slab<Open>,
    /// This field and the next two hold indices into `open`.
    by_number: BTreeMap<u64, usize>,
    by_key: HashMap<Key, usize>,
    /// The conversations that are over, ordered by the time of their last MAD.
    lingering: TimerHeap<usize, (Time, u64)>,
    hasher: RandomState,
    latest: Time,
    /// How many MADs and keys are held, to compare with `CAPACITY`.
    used: usize,
    finished: VecDeque<Conversation>,
}

/// The keys under which a MAD's conversation may be indexed. The most reliable comes last.
fn keys(hasher: &RandomState, captured: &Captured, content: &Content) -> [Option<Key>; 4] {
    let header = Header::of(&captured.bytes);
    let kind = Kind::of(&header, content);
    let [source, destination] =
        [captured.source, captured.destination].map(|end| hasher.hash_one((kind, end)));
    let key = |ends: [u64; 2], (what, number): (Identifier, u64)| {
        hasher.hash_one((ends[0] ^ what as u64, ends[1], number))
    };
    let senders = |identifier| key([source, destination], identifier);
    let receivers = |identifier| key([destination, source], identifier);
    let transaction = (Identifier::Transaction, header.transaction_id);
    let Some(message) = content.message() else {
        let requesters = |identifier| {
            if header.is_response() { receivers(identifier) } else { senders(identifier) }
        };
        let low = (Identifier::TransactionLow, header.transaction_id & 0xffff_ffff);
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
    let [sender, receiver] =
        message.comm_ids().map(|id| id.map(|id| (Identifier::CommId, id.0.into())));
    [
        (may_have_asked && !(may_answer && source == destination)).then(|| senders(transaction)),
        may_answer.then(|| receivers(transaction)),
        sender.map(senders),
        receiver.map(receivers),
    ]
}

/// Whether a MAD comes too late to be a resend in `earlier`. A copy from another capture point is
/// never too late, since in a merged file the two clocks may differ by any amount.
fn has_expired(earlier: &Conversation, captured: &Captured) -> bool {
    let first = &earlier.entries[0].captured;
    earlier.is_over
        && earlier.mads().all(|mad| captured.time.since(mad.time) > LINGER)
        && earlier.entries.iter().all(|entry| entry.also_at.is_empty())
        && !(first.bytes[16..] == captured.bytes[16..] && is_lost_copy(first, captured))
}

/// Whether a MAD is a new request that reuses the IDs of `earlier`.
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

/// Whether a request that appears again after its connection has ended is a copy that only one of
/// two capture points saw. A new connection would have a new transaction ID.
fn is_lost_copy(first: &Captured, again: &Captured) -> bool {
    let [one, other] = [first, again].map(|mad| mad.observation);
    first.bytes[12..16] == again.bytes[12..16]
        && (one.point != other.point || one.packet_id != other.packet_id)
}

/// The key of a conversation's request, by what stays the same when a client asks again.
fn request_key(hasher: &RandomState, conversation: &Conversation) -> Option<Key> {
    let content = Content::of(&conversation.entries[0].captured.bytes);
    let request = match content.message()? {
        Message::Request(it) => (it.service_id.0, it.qpn.0, &it.private_data[..]),
        Message::SidrRequest(it) => (it.service_id.0, 0, &it.private_data[..]),
        _ => return None,
    };
    Some(hasher.hash_one((conversation.ends, request)))
}

impl Conversations {
    /// Adds a MAD, and returns the conversation that it joined. Returns `None` for a packet that
    /// has already been seen at another capture point.
    pub fn push(&mut self, captured: &Captured) -> Option<&Conversation> {
        self.latest = captured.time;
        self.make_room();
        let content = Content::of(&captured.bytes);
        let keys = keys(&self.hasher, captured, &content);
        let owners = keys.map(|key| self.by_key.get(&key?).copied());
        let votes = |place: &usize| owners.iter().filter(|owner| **owner == Some(*place)).count();
        let mut best = owners.into_iter().flatten().max_by_key(votes);
        if let Some(place) = best {
            let known = &mut self.open[place].conversation;
            if known.recognise(captured, &content) {
                return None;
            } else if has_expired(known, captured) {
                self.finish(place, false);
                return self.push(captured);
            } else if starts_anew(known, captured, &content) {
                best = None;
            } else if known.entries.len() == Conversation::MAX_ENTRIES {
                self.finish(place, true);
                return self.push(captured);
            }
        }
        let place = best.unwrap_or_else(|| {
            self.count += 1;
            self.used += Conversation::USUAL_ENTRIES;
            let conversation = Conversation::new(self.count, captured, &content);
            let place =
                self.open.insert(Open { conversation, keys: SmallVec::new(), linger_timer: None });
            self.by_number.insert(self.count, place);
            place
        });
        let open = &mut self.open[place];

        // A wrong ID must not take another conversation's key from it.
        for (key, owner) in keys.into_iter().zip(owners) {
            if let Some(key) = key.filter(|_| owner.is_none() || best.is_none()) {
                self.by_key.insert(key, place);
                open.keys.push(key);
                self.used += 1;
            }
        }
        let conversation = &mut open.conversation;
        conversation.add(captured, &content);
        self.used += usize::from(conversation.entries.len() > Conversation::USUAL_ENTRIES);
        let since = conversation.is_over.then_some((captured.time, conversation.number));
        self.lingering.set(&mut open.linger_timer, since, place);
        self.link_second_request(place, &content);
        Some(&self.open[place].conversation)
    }

    /// A client that finds no listener in the standard class version asks again in ibcm's own. If a
    /// listener answers that, the first refusal was no problem.
    fn link_second_request(&mut self, place: usize, content: &Content) -> Option<()> {
        let Content::Cm(mad) = content else { return None };
        let (has_no_listener, has_no_version) = match &mad.message {
            Message::Reply(_) => (false, false),
            Message::Reject(it) if it.answered == Answered::Request => (
                it.reason == RejectReason::InvalidServiceId,
                it.reason == RejectReason::UnsupportedClassVersion,
            ),
            Message::SidrReply(it) => {
                (it.status == SidrStatus::Unsupported, it.status == SidrStatus::UnsupportedVersion)
            }
            _ => return None,
        };
        let open = &mut self.open[place];
        if mad.class_version != BESIDE_KERNEL_VERSION && has_no_listener {
            let key = request_key(&self.hasher, &open.conversation)?;
            self.by_key.insert(key, place);
            open.keys.push(key);
            self.used += 1;
        } else if mad.class_version == BESIDE_KERNEL_VERSION && !has_no_listener && !has_no_version
        {
            let (key, number) =
                (request_key(&self.hasher, &open.conversation)?, open.conversation.number);
            let first = *self.by_key.get(&key)?;
            self.open[first].conversation.continued_as = Some(number);
        }
        Some(())
    }

    fn make_room(&mut self) {
        while self.used > CAPACITY {
            let over = self.lingering.first().map(|(_, place)| place);
            let Some(place) = over.or_else(|| self.by_number.values().next().copied()) else {
                return;
            };
            self.finish(place, true);
        }
    }

    fn finish_before(&mut self, time: Time) {
        while let Some((_, place)) = self.lingering.first().filter(|((last, _), _)| *last < time) {
            self.finish(place, false);
        }
    }

    fn finish(&mut self, place: usize, is_early: bool) {
        let Open { mut conversation, keys, mut linger_timer } = self.open.remove(place);
        self.by_number.remove(&conversation.number);
        self.used -= keys.len() + conversation.entries.len().max(Conversation::USUAL_ENTRIES);
        for key in keys {
            if let Some(other) = self.by_key.remove(&key).filter(|owner| *owner != place) {
                self.by_key.insert(key, other);
            }
        }
        self.lingering.stop(&mut linger_timer);
        conversation.is_cut = is_early && !conversation.is_over;
        conversation.sort();
        self.finished.push_back(conversation);
    }

    /// Finishes the conversations that no resend can join any more. Without this, they wait for the
    /// rest of a file, which may hold the same packets as another point saw them.
    pub fn finish_those_long_over(&mut self) {
        self.finish_before(self.latest - LINGER);
    }

    /// Stops awaiting resends in the conversations that are over.
    pub fn finish_those_over(&mut self) {
        self.finish_before(Time(i64::MAX));
    }

    /// The conversation with this number, unless it is finished.
    pub fn get(&self, number: u64) -> Option<&Conversation> {
        self.by_number.get(&number).map(|place| &self.open[*place].conversation)
    }

    /// Removes the next finished conversation. Call it until it returns `None` after each
    /// [`push`](Self::push).
    pub fn pop_finished(&mut self) -> Option<Conversation> {
        self.finished.pop_front()
    }

    /// Finishes and returns all remaining conversations, at the end of the capture.
    pub fn into_rest(self) -> impl Iterator<Item = Conversation> {
        let Self { mut open, by_number, finished, .. } = self;
        finished.into_iter().chain(by_number.into_values().map(move |place| {
            let mut conversation = open.remove(place).conversation;
            conversation.sort();
            conversation
        }))
    }
}
