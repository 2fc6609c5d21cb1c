//! Requests that were refused or closed, so that a late copy of a REQ is not taken for a new one.
//!
//! `Endpoint::close` and `Endpoint::refuse` record them, and `receive` consults the record for each
//! REQ. This rule is ours: Linux forgets the peer's comm ID as soon as a connection ends
//! (`cm_enter_timewait`).

use std::time::Duration;

use ibcm_mad::cm::{Answered, Reject, RejectReason, Request};
use ibcm_mad::{CommId, Psn, Qpn};
use ibcm_sys::{Nanos, SECOND, nanos};

use crate::Via;
use crate::peer_key::{PeerKey, PeerMap};

/// How long a request is remembered. A requester resends for longer, so one that restarts with the
/// same numbers gets through in the end.
const LIFETIME: Nanos = 30 * SECOND;
/// When the newer table has this many entries, it replaces the older one.
const GENERATION_SIZE: usize = 4096;

#[derive(Clone)]
pub(crate) struct Closed {
    pub at: Nanos,
    /// These tell a copy from a new request that reuses the comm ID.
    pub qpn_and_psn: (Qpn, Psn),
    pub reject: Option<Box<Reject>>,
}

/// The last 4,096 to 8,192 requests that were refused or closed, for 30 s each. It has no timer.
/// Times count from any fixed moment.
#[derive(Clone, Default)]
pub struct ClosedRequests {
    newer: PeerMap<Closed>,
    older: PeerMap<Closed>,
}

impl ClosedRequests {
    /// Remembers a request, and the REJ that it got.
    pub fn refuse(&mut self, now: Duration, via: &Via, request: &Request, reject: Reject) {
        let key = PeerKey::comm_id(via.origin(), request.node_guid, request.sender);
        let qpn_and_psn = (request.qpn, request.starting_psn);
        self.insert(key, Closed { at: nanos(now), qpn_and_psn, reject: Some(Box::new(reject)) });
    }

    /// The answer to a copy of a remembered request. A requester that has moved on ignores it.
    pub fn answer(&self, now: Duration, via: &Via, request: &Request) -> Option<Reject> {
        let closed = via.find_origin(|origin| {
            let key = PeerKey::comm_id(origin, request.node_guid, request.sender);
            self.newer.get(&key).or_else(|| self.older.get(&key))
        })?;
        let is_copy = closed.qpn_and_psn == (request.qpn, request.starting_psn);
        (is_copy && nanos(now) < closed.at + LIFETIME).then(|| match &closed.reject {
            Some(reject) => Reject { answered: Answered::Request, ..(**reject).clone() },
            None => {
                Reject::new(CommId(0), request.sender, Answered::Request, RejectReason::Consumer)
            }
        })
    }

    pub(crate) fn insert(&mut self, key: PeerKey, closed: Closed) {
        if self.newer.len() == GENERATION_SIZE {
            std::mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
        }
        self.newer.insert(key, closed);
    }

    pub(crate) fn len(&self) -> usize {
        self.newer.len() + self.older.len()
    }
}
