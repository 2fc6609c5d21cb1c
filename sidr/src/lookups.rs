//! `Lookups`: the tables of both sides, and the queues of MADs and events that the owner drains.
//!
//! It passes each SIDR_REQ to `server`, and each SIDR_REP to `client`.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use ibcm_mad::agent::{Counters, Dropped, Transmit, Via};
use ibcm_mad::cm::{CmMad, Message, SidrStatus};
use ibcm_sys::{Cache, TimerHeap};

use crate::incoming::PeerKey;
use crate::outgoing::Outgoing;
use crate::{Answer, Event, Incoming};

const MAX_CACHED_ANSWERS: usize = 1024;

/// Names one lookup, ours or a peer's. It is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LookupId(u64);

/// All the lookups of one process, on all of its ports.
pub struct Lookups {
    pub(crate) outgoing: HashMap<LookupId, Outgoing>,
    pub(crate) by_request_id: HashMap<u32, LookupId>,
    pub(crate) timers: TimerHeap<LookupId, Instant>,
    pub(crate) admitted: HashMap<LookupId, Incoming>,
    pub(crate) by_peer_key: HashMap<PeerKey, LookupId>,
    /// Recent answers, for peers that resend because the reply was lost.
    pub(crate) answered: Cache<PeerKey, (Incoming, Answer)>,
    pub(crate) counters: Counters,
    pub(crate) events: VecDeque<(LookupId, Event)>,
    transmits: VecDeque<Transmit>,
    last_id: u64,
}

impl Default for Lookups {
    fn default() -> Self {
        Self {
            outgoing: HashMap::new(),
            by_request_id: HashMap::new(),
            timers: TimerHeap::default(),
            admitted: HashMap::new(),
            by_peer_key: HashMap::new(),
            answered: Cache::new(MAX_CACHED_ANSWERS),
            counters: Counters::default(),
            events: VecDeque::new(),
            transmits: VecDeque::new(),
            last_id: 0,
        }
    }
}

impl Lookups {
    /// Takes a MAD from the wire. If it is a new request, the caller admits or refuses it.
    pub fn receive(&mut self, now: Instant, via: Via, mad: CmMad) -> Option<Incoming> {
        self.counters.received += 1;
        let is_known = mad.has_known_version();
        let CmMad { class_version, transaction_id, message } = mad;
        let outcome = match message {
            Message::SidrRequest(request) if is_known => {
                self.on_request(now, Incoming { via, class_version, transaction_id, request })
            }
            Message::SidrReply(reply) if is_known => {
                self.on_reply(now, (via, class_version), reply).map(|()| None)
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
        if self.remove_outgoing(id).is_none() {
            // The peer's lookup may be over already.
            let _ = self.answer(now, id, &Answer::with_status(SidrStatus::Rejected));
        }
    }

    /// The next lookup of ours that has ended, and its outcome.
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

    pub(crate) fn transmit(&mut self, via: Via, mad: CmMad) {
        self.counters.sent += 1;
        self.transmits.push_back(Transmit { via, mad });
    }
}
