//! Requests that are over, so that a late copy is not taken for a new one.

use std::time::Duration;

use ibcm_mad::cm::{Answered, Reject, RejectReason, Request};
use ibcm_mad::{CommId, Psn, Qpn};

use crate::Via;
use crate::calls::rejection;
use crate::names::{ByName, PeerName};
use ibcm_sys::{Nanos, SECOND, nanos};

/// Less than a requester goes on asking, so one that restarts with the same numbers gets through.
const KEPT_FOR: Nanos = 30 * SECOND;
const GENERATION: usize = 4096;

#[derive(Clone)]
pub(crate) struct Closed {
    pub at: Nanos,
    /// With the name, they tell a copy from a new request whose comm ID is used again.
    pub numbers: (Qpn, Psn),
    pub refusal: Option<Box<Reject>>,
}

/// The last 4,096 to 8,192 requests that were refused or closed, for 30 s each. It has no timer.
/// Times count from any fixed moment.
#[derive(Clone, Default)]
pub struct ClosedRequests {
    newer: ByName<Closed>,
    older: ByName<Closed>,
}

impl ClosedRequests {
    /// Remembers a request, and the REJ that it got.
    pub fn refuse(&mut self, now: Duration, via: &Via, request: &Request, reject: Reject) {
        let name = PeerName::id(via.origin(), request.node_guid, request.sender);
        let numbers = (request.qpn, request.starting_psn);
        self.insert(name, Closed { at: nanos(now), numbers, refusal: Some(Box::new(reject)) });
    }

    /// The answer to a copy of a remembered request. A requester that has moved on ignores it.
    pub fn answer(&self, now: Duration, via: &Via, request: &Request) -> Option<Reject> {
        let closed = via.find_origin(|origin| {
            let name = PeerName::id(origin, request.node_guid, request.sender);
            self.newer.get(&name).or_else(|| self.older.get(&name))
        })?;
        let is_copy = closed.numbers == (request.qpn, request.starting_psn);
        (is_copy && nanos(now) < closed.at + KEPT_FOR).then(|| match &closed.refusal {
            Some(reject) => Reject { answered: Answered::Request, ..(**reject).clone() },
            None => rejection(CommId(0), request.sender, Answered::Request, RejectReason::Consumer),
        })
    }

    pub(crate) fn insert(&mut self, name: PeerName, closed: Closed) {
        if self.newer.len() == GENERATION {
            std::mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
        }
        self.newer.insert(name, closed);
    }

    pub(crate) fn len(&self) -> usize {
        self.newer.len() + self.older.len()
    }
}
