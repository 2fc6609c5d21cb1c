//! Briefly holds the requests for a service whose listener has just closed, in case it opens again.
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

/// How long requests are held after a listener closes. It is well within a peer's resend time.
const GRACE: Duration = Duration::from_secs(2);
/// The limits on remembered listeners and on held requests, for each user.
const MAX_CLOSED: usize = 64;
const MAX_HELD: usize = 256;

type Request = (Via, Vec<u8>, CmMad, Result<Arrival, RejectReason>);

#[derive(Default)]
pub(super) struct Reopening {
    /// Oldest first: until when, whose listener, of which user, and of which service.
    closed: VecDeque<(Instant, Slot, u32, ServiceId)>,
    held: Vec<(u32, Request)>,
}

impl Reopening {
    pub fn note_closed(&mut self, owner: Slot, uid: u32, service: ServiceId) {
        let own = || (0..self.closed.len()).filter(|&at| self.closed[at].2 == uid);
        if let Some(oldest) = own().next().filter(|_| own().count() == MAX_CLOSED) {
            self.closed.remove(oldest);
        }
        self.closed.push_back((Instant::now() + GRACE, owner, uid, service));
    }

    pub fn hold(&mut self, uid: u32, request: Request) {
        self.held.push((uid, request));
    }

    /// The user whose listener of this service has just closed, in a client that lives.
    pub fn may_reopen(&self, service: ServiceId, lives: impl Fn(Slot) -> bool) -> Option<u32> {
        let found = self.closed.iter().find(|&&(_, owner, _, it)| it == service && lives(owner));
        found.map(|&(_, _, uid, _)| uid)
    }

    pub fn has_room(&self, uid: u32) -> bool {
        self.held.iter().filter(|&&(user, _)| user == uid).count() < MAX_HELD
    }

    /// Forgets the listeners whose time is up, and returns all held requests to be routed again.
    pub fn take_held(&mut self) -> Vec<Request> {
        self.closed.retain(|&(until, ..)| Instant::now() < until);
        self.held.drain(..).map(|(_, request)| request).collect()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.closed.front().map(|&(until, ..)| until)
    }
}
