//! Requests for a port whose listener has just closed, and may be about to open again.
//!
//! perftest's server does that while its client is connecting, and a refusal crashes the client. On
//! Linux the server is quick enough; here its calls must cross the socket first.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ibcm_cm_core::Via;
use ibcm_cm_core::id::Arrival;
use ibcm_mad::ServiceId;
use ibcm_mad::cm::{CmMad, RejectReason};

use super::Server;
use crate::Slot;

/// Well within the time after which a peer sends its request again.
const GRACE: Duration = Duration::from_secs(2);
const MAX_CLOSED: usize = 64;
const MAX_HELD: usize = 256;

type Request = (Via, Vec<u8>, CmMad, Result<Arrival, RejectReason>);

#[derive(Default)]
pub(super) struct Reopening {
    /// Oldest first: until when, whose listener, and of which service.
    closed: VecDeque<(Instant, Slot, ServiceId)>,
    held: Vec<(ServiceId, Request)>,
}

impl Reopening {
    pub fn note_closed(&mut self, owner: Slot, service: ServiceId) {
        if self.closed.len() == MAX_CLOSED {
            self.closed.pop_front();
        }
        self.closed.push_back((Instant::now() + GRACE, owner, service));
    }

    pub fn hold(&mut self, service: ServiceId, request: Request) {
        self.held.push((service, request));
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.closed.front().map(|&(until, ..)| until)
    }
}

impl Server {
    fn may_reopen(&self, service: ServiceId) -> bool {
        let is_hopeful = |(_, owner, closed): &(_, Slot, _)| {
            *closed == service && self.members.contains_key(owner)
        };
        self.reopening.closed.iter().any(is_hopeful) && !self.switchboard.has_listener(service)
    }

    pub(super) fn should_hold(&self, service: ServiceId) -> bool {
        self.reopening.held.len() < MAX_HELD && self.may_reopen(service)
    }

    /// Routes those whose port has a listener again, or has had its time.
    pub(super) fn review_held_requests(&mut self) {
        self.reopening.closed.retain(|&(until, ..)| Instant::now() < until);
        for (service, (via, bytes, mad, arrival)) in std::mem::take(&mut self.reopening.held) {
            if self.may_reopen(service) {
                self.reopening.hold(service, (via, bytes, mad, arrival));
            } else {
                self.switch(via, (bytes, Some(&mad)), arrival);
            }
        }
    }
}
