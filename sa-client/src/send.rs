//! Sending queries: each waits in the queue, is resent until it is answered, and ends for each
//! waiter.
//!
//! `client` adds the waiters and runs the timers. At most `Settings::max_outstanding` queries are
//! in flight, and a query is dropped when its last waiter's deadline has passed.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ibcm_mad::port::{Envelope, MadAddress};
use ibcm_mad::sa::{Records, SaMad};
use rand::Rng;

use crate::query::{Query, QueryId, Tag, Transaction};
use crate::requests::QueryKind;
use crate::{Answer, SaClient, SaError};

/// After this many unanswered attempts, a redirect is given up and the SA itself is asked again.
const MAX_TIMEOUTS: u32 = 3;

impl<W> SaClient<W> {
    pub(crate) fn add_waiter(
        &mut self,
        now: Instant,
        kind: QueryKind,
        deadline: Instant,
        waiter: Option<W>,
    ) {
        self.last_id += 1;
        let new_id = self.last_id;
        let id = match kind.is_shared() {
            true => *self.shared.entry(kind).or_insert(new_id),
            false => new_id,
        };
        self.callers += usize::from(waiter.is_some());
        let mut timer = None;
        self.deadlines.set(&mut timer, Some((deadline, new_id)), id);
        let query = self.queries.entry(id).or_insert_with(|| {
            let waiters = BTreeMap::new();
            Query { kind, started: now, waiters, transaction: None, is_stale: false }
        });
        query.waiters.insert(new_id, (timer, waiter));
        if id != new_id {
            self.counters.shared += 1;
        } else if matches!(kind, QueryKind::Subscription(_)) {
            self.start_transaction(now, id, kind.first_request(self.has_qos));
        } else {
            self.queue.insert(id);
            self.start_queued(now);
        }
    }

    pub(crate) fn start_queued(&mut self, now: Instant) {
        while self.sa.is_some()
            && self.transactions.len()
                < self.settings.max_outstanding + self.pending_subscriptions().count()
            && let Some(id) = self.queue.pop_first()
        {
            self.start_transaction(now, id, self.queries[&id].kind.first_request(self.has_qos));
        }
    }

    /// Sends a query's next request, in place of any earlier one.
    pub(crate) fn start_transaction(&mut self, now: Instant, id: QueryId, request: SaMad) {
        let tag = self.unused_tag();
        let (Some(sent_to), Some(query)) = (self.sa, self.queries.get_mut(&id)) else { return };
        let earlier = query.transaction.replace(tag);
        self.end_transaction(earlier);
        self.counters.path_queries += u64::from(matches!(request.records, Records::Paths(_)));
        let transaction = Transaction {
            query: id,
            request,
            sent_to,
            attempts: 0,
            resend_timer: None,
            timeouts: 0,
            redirects: 0,
            found_busy: false,
        };
        self.transactions.insert(tag, transaction);
        self.attempt(now, tag);
    }

    pub(crate) fn unused_tag(&mut self) -> Tag {
        loop {
            self.last_tag = self.last_tag.next();
            if !self.transactions.contains_key(&self.last_tag) {
                return self.last_tag;
            }
        }
    }

    /// Sends a transaction's request, for the first time or again, and sets its timer.
    pub(crate) fn attempt(&mut self, now: Instant, tag: Tag) {
        let Some(transaction) = self.transactions.get_mut(&tag) else { return };
        transaction.sent_to = self.redirect.or(self.sa).unwrap_or(transaction.sent_to);
        transaction.request.transaction_id = tag.transaction_id(transaction.attempts);
        self.counters.resent += u64::from(transaction.attempts > 0);
        transaction.attempts = transaction.attempts.saturating_add(1);
        let (peer, bytes) = (transaction.sent_to, transaction.request.encode());
        self.transmit(peer, bytes);
        self.back_off(now, tag);
    }

    pub(crate) fn transmit(&mut self, peer: MadAddress, bytes: Vec<u8>) {
        self.counters.sent += 1;
        self.transmits.push_back(Envelope { peer, bytes });
    }

    /// Sets the next attempt. The jitter keeps the hosts of a job from asking in step.
    pub(crate) fn back_off(&mut self, now: Instant, tag: Tag) {
        const JITTER: f64 = 0.25;
        let Some(transaction) = self.transactions.get_mut(&tag) else { return };
        let growth = 1.5_f64.powf(f64::from(transaction.attempts - 1));
        let longest = self.settings.max_resend_interval.as_secs_f64() / (1. + JITTER);
        let pause = (self.settings.first_resend_interval.as_secs_f64() * growth).min(longest);
        let pause = pause * self.random.random_range(1. - JITTER..1. + JITTER);
        self.resends.set(
            &mut transaction.resend_timer,
            Some(now + Duration::from_secs_f64(pause)),
            tag,
        );
    }

    pub(crate) fn resend_unanswered(&mut self, now: Instant) {
        while let Some(tag) = self.resends.due(now) {
            let transaction =
                self.transactions.get_mut(&tag).expect("a timer ends with its transaction");
            transaction.timeouts = transaction.timeouts.saturating_add(1);
            if transaction.timeouts >= MAX_TIMEOUTS {
                transaction.found_busy = false;
                self.redirect.take_if(|redirect| *redirect == transaction.sent_to);
            }
            self.attempt(now, tag);
        }
    }

    fn end_transaction(&mut self, tag: Option<Tag>) {
        if let Some(mut transaction) = tag.and_then(|tag| self.transactions.remove(&tag)) {
            self.resends.stop(&mut transaction.resend_timer);
        }
    }

    /// Puts the queries in flight back at the head of the queue. Late responses no longer count.
    pub(crate) fn requeue_transactions(&mut self) {
        for mut transaction in std::mem::take(&mut self.transactions).into_values() {
            self.resends.stop(&mut transaction.resend_timer);
            self.queries.entry(transaction.query).and_modify(|query| query.transaction = None);
            self.queue.insert(transaction.query);
        }
    }

    pub(crate) fn expire_waiters(&mut self, now: Instant) {
        while let Some(((_, waiter_id), id)) =
            self.deadlines.first().filter(|((at, _), _)| *at <= now)
        {
            let error = self.timeout_error(&self.queries[&id]);
            let query = self.queries.get_mut(&id).expect("a deadline ends with its query");
            let (mut timer, waiter) =
                query.waiters.remove(&waiter_id).expect("a deadline ends with its waiter");
            self.deadlines.stop(&mut timer);
            if query.waiters.is_empty() {
                self.remove(id);
            }
            match waiter {
                Some(waiter) => self.answer(waiter, Err(error)),
                None => self.resubscribe_at = Some(now),
            }
        }
    }

    /// The error that best explains why a query has no answer at its deadline.
    fn timeout_error(&self, query: &Query<W>) -> SaError {
        match (query.transaction.map(|tag| &self.transactions[&tag]), query.kind) {
            _ if self.sa.is_none() => SaError::NoSm,
            (Some(transaction), QueryKind::Paths(key))
                if matches!(transaction.request.records, Records::Nodes(_)) =>
            {
                key.no_path()
            }
            (Some(transaction), _) if transaction.found_busy => SaError::NoResources,
            (None, _) if self.last_busy >= Some(query.started) => SaError::NoResources,
            _ => self.send_failure.clone().map_or(SaError::TimedOut, SaError::NotSent),
        }
    }

    pub(crate) fn finish(&mut self, id: QueryId, outcome: &Result<Answer, SaError>) {
        for waiter in self.remove(id) {
            self.answer(waiter, outcome.clone());
        }
    }

    fn answer(&mut self, waiter: W, outcome: Result<Answer, SaError>) {
        self.callers -= 1;
        self.answers.push_back((waiter, outcome));
    }

    /// Forgets a query, and gives the callers that still wait for it.
    pub(crate) fn remove(&mut self, id: QueryId) -> Vec<W> {
        let Some(query) = self.queries.remove(&id) else { return Vec::new() };
        self.shared.remove(&query.kind);
        self.queue.remove(&id);
        self.end_transaction(query.transaction);
        let callers = query.waiters.into_values().filter_map(|(mut timer, waiter)| {
            self.deadlines.stop(&mut timer);
            waiter
        });
        callers.collect()
    }
}
