//! `SaClient`: its state, and the calls of its owner, which keeps one for each InfiniBand port.
//!
//! A call that the cache cannot answer adds a waiter to a query. `send` and `receive` then run it.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use ibcm_mad::port::{Envelope, MadAddress};
use ibcm_mad::sa::PathRecord;
use ibcm_mad::{Gid, Lid};
use ibcm_sys::TimerHeap;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::path_cache::PathCache;
use crate::query::{Query, QueryId, Tag, Transaction, WaiterId};
use crate::requests::{PathKey, QueryKind};
use crate::{Answer, Event, MemberCall, PathQuery, SaError, Settings};

/// Totals since the client was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// MADs sent, resends included.
    pub sent: u64,
    /// Requests sent again.
    pub resent: u64,
    /// PathRecord requests, resends excluded.
    pub path_queries: u64,
    /// Calls that the cache answered.
    pub cache_hits: u64,
    /// Calls that joined an identical query.
    pub shared: u64,
    /// MADs received, dropped ones included.
    pub received: u64,
    /// Responses that said busy, or out of resources.
    pub busy: u64,
    /// Responses that named another place to ask.
    pub redirects: u64,
    /// Reports from the SA.
    pub reports: u64,
    /// MADs dropped because they were malformed, not the SA's, or answered nothing still asked.
    pub dropped: u64,
    /// Notices dropped because too many events were unread.
    pub lost_events: u64,
}

/// One port's client. `W` is the caller's name for a waiter, which comes back with the answer.
pub struct SaClient<W> {
    pub(crate) settings: Settings,
    pub(crate) random: StdRng,
    pub(crate) counters: Counters,
    pub(crate) is_shut_down: bool,

    lid: Lid,
    pub(crate) sa: Option<MadAddress>,
    has_had_sa: bool,
    pub(crate) redirect: Option<MadAddress>,
    pub(crate) has_qos: Option<bool>,
    pub(crate) last_busy: Option<Instant>,
    /// Why the port refused the latest MAD, if it did.
    pub(crate) send_failure: Option<String>,
    pub(crate) wants_notices: bool,
    /// When to subscribe again. It is `None` until this SA has been asked for subscriptions.
    pub(crate) resubscribe_at: Option<Instant>,

    pub(crate) cache: PathCache,
    pub(crate) queries: BTreeMap<QueryId, Query<W>>,
    /// The queries that an identical call may join.
    pub(crate) shared: HashMap<QueryKind, QueryId>,
    /// The queries that are not in flight, oldest first.
    pub(crate) queue: BTreeSet<QueryId>,
    pub(crate) transactions: BTreeMap<Tag, Transaction>,
    pub(crate) resends: TimerHeap<Tag, Instant>,
    /// The waiters' deadlines. Equal ones expire in the order of their calls.
    pub(crate) deadlines: TimerHeap<QueryId, (Instant, WaiterId)>,
    /// How many waiters there are, not counting the client's own for its subscriptions.
    pub(crate) callers: usize,
    pub(crate) last_id: u64,
    pub(crate) last_tag: Tag,

    pub(crate) transmits: VecDeque<Envelope>,
    pub(crate) answers: VecDeque<(W, Result<Answer, SaError>)>,
    pub(crate) events: VecDeque<Event>,
    sm_changed: bool,
}

impl<W> SaClient<W> {
    /// A client that knows of no SA yet. `seed` sets its jitter, and must differ between hosts.
    pub fn new(settings: Settings, seed: u64) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        Self {
            settings: settings.clamped(),
            last_tag: Tag::of(random.random()),
            random,
            counters: Counters::default(),
            is_shut_down: false,
            lid: Lid(0),
            sa: None,
            has_had_sa: false,
            redirect: None,
            has_qos: None,
            last_busy: None,
            send_failure: None,
            wants_notices: false,
            resubscribe_at: None,
            cache: PathCache::default(),
            queries: BTreeMap::new(),
            shared: HashMap::new(),
            queue: BTreeSet::new(),
            transactions: BTreeMap::new(),
            resends: TimerHeap::default(),
            deadlines: TimerHeap::default(),
            callers: 0,
            last_id: 0,
            transmits: VecDeque::new(),
            answers: VecDeque::new(),
            events: VecDeque::new(),
            sm_changed: false,
        }
    }

    /// Asks for the paths to a port. A success has at least one. If the result is pending,
    /// [`poll_answer`](Self::poll_answer) returns `waiter` exactly once, by `deadline`.
    pub fn paths(
        &mut self,
        now: Instant,
        query: &PathQuery,
        deadline: Instant,
        waiter: W,
    ) -> Poll<Result<Arc<[PathRecord]>, SaError>> {
        let key = PathKey::new(query, self.settings.key_by_service);
        if let Some(outcome) = self.cache.get(now, &key) {
            self.counters.cache_hits += 1;
            return Poll::Ready(outcome.clone());
        }
        if let Err(error) = self.check_limits() {
            return Poll::Ready(Err(error));
        }
        self.add_waiter(now, QueryKind::Paths(key), deadline, Some(waiter));
        self.wants_notices = self.settings.subscribe;
        self.keep_subscribed(now);
        Poll::Pending
    }

    /// Makes a call, for which [`poll_answer`](Self::poll_answer) returns `waiter` exactly once, by
    /// `deadline`. Nothing is cached, and only identical Gets share a MAD.
    ///
    /// Calls can overtake each other, so make one at a time for each group. A Delete whose first
    /// answer was lost is refused when it is sent again.
    pub fn member(&mut self, now: Instant, call: MemberCall, deadline: Instant, waiter: W) {
        self.call(now, QueryKind::Member(call), deadline, waiter);
    }

    /// Asks which node has a LID. [`poll_answer`](Self::poll_answer) returns `waiter` exactly once,
    /// by `deadline`.
    pub fn node(&mut self, now: Instant, lid: Lid, deadline: Instant, waiter: W) {
        self.call(now, QueryKind::Node(lid), deadline, waiter);
    }

    fn call(&mut self, now: Instant, kind: QueryKind, deadline: Instant, waiter: W) {
        match self.check_limits() {
            Err(error) => self.answers.push_back((waiter, Err(error))),
            Ok(()) => self.add_waiter(now, kind, deadline, Some(waiter)),
        }
    }

    /// Drops what was cached about `destination` before that time, as when a connection timed out.
    pub fn invalidate_paths(&mut self, destination: Gid, fetched_before: Instant) {
        self.cache.invalidate(destination, |fetched| fetched < fetched_before);
    }

    /// Drops every cached path, and every cached failure.
    pub fn forget_paths(&mut self) {
        self.cache = PathCache::default();
    }

    fn check_limits(&self) -> Result<(), SaError> {
        let limit = self.settings.max_waiting;
        if self.is_shut_down {
            return Err(SaError::ShutDown);
        }
        if self.callers < limit { Ok(()) } else { Err(SaError::QueueFull(limit)) }
    }

    /// Tells it the port's LID and where the SA is, if anywhere. A change of either empties the
    /// cache, and starts pending queries and subscriptions afresh.
    pub fn set_port(&mut self, now: Instant, lid: Lid, sa: Option<MadAddress>) {
        if (lid, sa) == (self.lid, self.sa) || self.is_shut_down {
            return;
        }
        (self.lid, self.sa) = (lid, sa);
        self.sm_restarted(now);
    }

    /// Starts over as with a new subnet manager. Call it when the SM turns out to have forgotten
    /// us.
    pub fn sm_restarted(&mut self, now: Instant) {
        if self.is_shut_down {
            return;
        }
        self.sm_changed |= self.sa.is_some() && self.has_had_sa;
        self.has_had_sa |= self.sa.is_some();
        (self.redirect, self.has_qos, self.last_busy) = (None, None, None);
        self.cache = PathCache::default();
        self.transmits.clear();
        self.abandon_subscriptions();
        self.requeue_transactions();
        self.start_queued(now);
        self.keep_subscribed(now);
    }

    /// Whether a change of the port would matter, so that [`set_port`](Self::set_port) should be
    /// called from time to time.
    pub fn wants_port_polled(&self) -> bool {
        !self.queries.is_empty() || !self.cache.is_empty() || self.wants_notices
    }

    /// Whether a request's last attempt has timed out.
    pub fn has_unanswered(&self) -> bool {
        self.transactions.values().any(|transaction| transaction.timeouts > 0)
    }

    /// Fails every waiter and all later calls, and queues the end of each subscription, once.
    pub fn shut_down(&mut self, _now: Instant) {
        self.is_shut_down = true;
        self.cache = PathCache::default();
        while let Some((&id, _)) = self.queries.first_key_value() {
            self.finish(id, &Err(SaError::ShutDown));
        }
        self.unsubscribe();
    }

    /// When [`handle_timers`](Self::handle_timers) next has work.
    pub fn next_deadline(&self) -> Option<Instant> {
        let resend = self.resends.first().map(|(at, _)| at);
        let deadline = self.deadlines.first().map(|((at, _), _)| at);
        [resend, deadline, self.cache.next_expiry()].into_iter().flatten().min()
    }

    /// Fires the timers that are due. Feed in waiting MADs first: they may be the answers.
    pub fn handle_timers(&mut self, now: Instant) {
        self.cache.expire(now);
        self.expire_waiters(now);
        self.resend_unanswered(now);
        self.start_queued(now);
    }

    /// The next MAD to send.
    pub fn poll_transmit(&mut self) -> Option<Envelope> {
        self.transmits.pop_front()
    }

    /// Tells the client whether the port took a MAD. A refused MAD is resent like a lost one, but
    /// at the deadline the error is [`SaError::NotSent`] and not a timeout.
    pub fn note_sent(&mut self, outcome: std::io::Result<()>) {
        self.send_failure = outcome.err().map(|cause| cause.to_string());
    }

    /// The next waiter whose call has ended.
    pub fn poll_answer(&mut self) -> Option<(W, Result<Answer, SaError>)> {
        self.answers.pop_front()
    }

    /// The next thing that happened in the subnet.
    pub fn poll_event(&mut self) -> Option<Event> {
        let sm_changed = std::mem::take(&mut self.sm_changed);
        sm_changed.then_some(Event::SmChanged).or_else(|| self.events.pop_front())
    }

    /// What it has done so far.
    pub fn counters(&self) -> Counters {
        self.counters
    }
}
