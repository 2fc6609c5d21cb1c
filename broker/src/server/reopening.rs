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
    held: Vec<Request>,
}

impl Reopening {
    pub fn note_closed(&mut self, owner: Slot, service: ServiceId) {
        if self.closed.len() == MAX_CLOSED {
            self.closed.pop_front();
        }
        self.closed.push_back((Instant::now() + GRACE, owner, service));
    }

    pub fn hold(&mut self, request: Request) {
        self.held.push(request);
    }

    /// Whether a listener of this service has just closed, in a client that lives.
    pub fn may_reopen(&self, service: ServiceId, lives: impl Fn(Slot) -> bool) -> bool {
        self.closed.iter().any(|&(_, owner, closed)| closed == service && lives(owner))
    }

    pub fn is_full(&self) -> bool {
        self.held.len() >= MAX_HELD
    }

    /// Forgets the listeners that have had their time, and gives up all requests to be routed again.
    pub fn take_held(&mut self) -> Vec<Request> {
        self.closed.retain(|&(until, ..)| Instant::now() < until);
        std::mem::take(&mut self.held)
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.closed.front().map(|&(until, ..)| until)
    }
}
