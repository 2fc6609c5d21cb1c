//! The table of lookups, and what enters and leaves it.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::Instant;

use ibcm_mad::agent::{Counters, Dropped, Transmit, Via};
use ibcm_mad::cm::{self, CmMad, Message, SidrStatus};

use crate::answering::PeerName;
use crate::asking::Asked;
use crate::memory::Memory;
use crate::{Answer, Event, Incoming};

/// Names one lookup, ours or a peer's. It is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LookupId(u64);

/// All the lookups of one process, on all of its ports.
#[derive(Default)]
pub struct Lookups {
    pub(crate) asked: HashMap<LookupId, Asked>,
    pub(crate) by_request_id: HashMap<u32, LookupId>,
    pub(crate) deadlines: BTreeSet<(Instant, LookupId)>,
    pub(crate) admitted: HashMap<LookupId, Incoming>,
    pub(crate) by_peer_name: HashMap<PeerName, LookupId>,
    pub(crate) answered: Memory,
    pub(crate) counters: Counters,
    pub(crate) events: VecDeque<(LookupId, Event)>,
    transmits: VecDeque<Transmit>,
    last_id: u64,
}

impl Lookups {
    /// Takes a MAD from the wire. If it is a new request, the caller admits or refuses it.
    pub fn receive(&mut self, now: Instant, via: Via, mad: CmMad) -> Option<Incoming> {
        self.counters.received += 1;
        let CmMad { class_version, transaction_id, message } = mad;
        let outcome = match (class_version, message) {
            (cm::CLASS_VERSION, Message::SidrRequest(request)) => {
                self.on_request(now, Incoming { via, transaction_id, request })
            }
            (cm::CLASS_VERSION, Message::SidrReply(reply)) => {
                self.on_reply(via, reply).map(|()| None)
            }
            _ => Err(Dropped::Unsupported),
        };
        outcome.unwrap_or_else(|cause| {
            self.counters.count_drop(cause);
            None
        })
    }

    /// Cancels a lookup of ours, or rejects a peer's that has no answer yet.
    pub fn release(&mut self, now: Instant, id: LookupId) {
        if self.stop_asking(id).is_none() {
            let _may_be_over = self.answer(now, id, &Answer::bare(SidrStatus::Rejected));
        }
    }

    /// The next end of a lookup of ours.
    pub fn poll_event(&mut self) -> Option<(LookupId, Event)> {
        self.events.pop_front()
    }

    /// The next MAD to send.
    pub fn poll_transmit(&mut self) -> Option<Transmit> {
        self.transmits.pop_front()
    }

    /// What it has sent, received and dropped.
    pub fn counters(&self) -> Counters {
        self.counters
    }

    pub(crate) fn new_id(&mut self) -> LookupId {
        self.last_id += 1;
        LookupId(self.last_id)
    }

    pub(crate) fn transmit(&mut self, via: Via, transaction_id: u64, message: Message) {
        self.counters.sent += 1;
        let mad = CmMad { class_version: cm::CLASS_VERSION, transaction_id, message };
        self.transmits.push_back(Transmit { via, mad });
    }
}
