//! The calls to the SA that are under way, and the timers for deadlines and retries. The other
//! modules add to them, and `Memberships` hands them to the owner.

use std::collections::{HashMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use ibcm_mad::{Gid, Pkey};
use ibcm_sa_client::MemberCall;
use ibcm_sys::{Timer, TimerHeap};

use crate::group::GroupKey;

/// The longest that one call holds up its group.
pub(crate) const MAX_CALL_TIME: Duration = Duration::from_secs(10);

/// How long past a user's deadline to wait for a call that has the same deadline. The call's error
/// says more than a plain timeout.
pub(crate) const GRACE: Duration = Duration::from_millis(100);

const FIRST_RETRY_DELAY: Duration = Duration::from_millis(125);
const MAX_DOUBLINGS: u32 = 5;

/// Names a call until it is [answered](crate::Memberships::on_response).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CallId(u64);

#[derive(Clone, Copy)]
pub(crate) enum Target {
    Group(GroupKey),
    Broadcast(Pkey),
}

pub(crate) struct Call {
    pub target: Target,
    pub request: MemberCall,
    pub deadline: Instant,
    /// Whether its answer may no longer be true when it comes.
    pub is_stale: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum TimerKind<W> {
    Deadline(W),
    Retry(Target),
}

pub(crate) struct Schedule<W> {
    pub calls: HashMap<CallId, Call>,
    pub unsent: VecDeque<(CallId, MemberCall, Instant)>,
    /// Timers with one time fire in the order in which they were set.
    pub timers: TimerHeap<TimerKind<W>, (Instant, u64)>,
    last_number: u64,
}

impl<W: Copy> Schedule<W> {
    pub fn new() -> Self {
        let (calls, unsent, timers) = Default::default();
        Self { calls, unsent, timers, last_number: 0 }
    }

    pub fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub fn next_id(&mut self) -> CallId {
        CallId(self.next_number())
    }

    pub fn call(&mut self, target: Target, request: MemberCall, deadline: Instant) -> CallId {
        let id = self.next_id();
        self.calls.insert(id, Call { target, request, deadline, is_stale: false });
        self.unsent.push_back((id, request, deadline));
        id
    }

    pub fn mark_stale(&mut self, call: Option<CallId>) {
        if let Some(call) = call.and_then(|id| self.calls.get_mut(&id)) {
            call.is_stale = true;
        }
    }

    /// Whether `call` ends by a deadline that has only just passed.
    pub fn is_about_to_end(&self, now: Instant, call: Option<CallId>, deadline: Instant) -> bool {
        now < deadline + GRACE && call.is_some_and(|id| self.calls[&id].deadline <= deadline)
    }

    /// Sets or moves the timer that its owner keeps in `kept`.
    pub fn set_timer(&mut self, kept: &mut Option<Timer>, at: Instant, kind: TimerKind<W>) {
        let at = (at, self.next_number());
        self.timers.set(kept, Some(at), kind);
    }
}

/// The wait before a retry, which doubles with each failure. It differs between ports, which all
/// meet a new SM at once.
pub(crate) fn retry_delay(port: Gid, failures: u32) -> Duration {
    let mut hasher = DefaultHasher::new();
    (port, failures).hash(&mut hasher);
    let longest = FIRST_RETRY_DELAY * (1 << failures.min(MAX_DOUBLINGS));
    longest - longest * u32::from(hasher.finish() as u8) / 512
}
