//! A query's life: it waits in the queue, flies until it is answered, and ends for each waiter.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ibcm_mad::port::{Envelope, MadAddress};
use ibcm_mad::sa::{Records, SaMad};
use rand::Rng;

use crate::question::Question;
use crate::{Answer, SaClient, SaError};

pub(crate) type QueryId = u64;
pub(crate) type WaiterId = u64;

/// After this many requests in vain, the place that we were redirected to is given up.
const MAX_SILENCES: u32 = 3;

/// The 24 bits of a transaction ID that all attempts at one request share. The 8 below them count
/// the attempts, as the kernel refuses an ID that it is waiting on. Those above are not ours.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tag(u32);

impl Tag {
    pub fn of(transaction_id: u64) -> Self {
        Self(transaction_id as u32 & !0xff)
    }

    pub fn transaction_id(self, attempt: u32) -> u64 {
        (self.0 | attempt & 0xff).into()
    }
}

pub(crate) struct Query<W> {
    pub question: Question,
    asked: Instant,
    /// Each with its deadline; `None` is the client itself.
    waiters: BTreeMap<WaiterId, (Instant, Option<W>)>,
    flight: Option<Tag>,
    /// A trap about the destination came meanwhile, so the answer may be from before it.
    pub overtaken: bool,
}

/// A request that awaits its response.
pub(crate) struct Flight {
    pub query: QueryId,
    pub request: SaMad,
    pub sent_to: MadAddress,
    attempts: u32,
    resend_at: Instant,
    pub silences: u32,
    pub redirects: u32,
    pub found_busy: bool,
}

impl<W> SaClient<W> {
    pub(crate) fn ask(
        &mut self,
        now: Instant,
        question: Question,
        deadline: Instant,
        waiter: Option<W>,
    ) {
        self.last_id += 1;
        let fresh = self.last_id;
        let id = match question.is_shared() {
            true => *self.shared.entry(question).or_insert(fresh),
            false => fresh,
        };
        self.callers += usize::from(waiter.is_some());
        self.deadlines.insert((deadline, id, fresh));
        let query = self.queries.entry(id).or_insert_with(|| {
            let waiters = BTreeMap::new();
            Query { question, asked: now, waiters, flight: None, overtaken: false }
        });
        query.waiters.insert(fresh, (deadline, waiter));
        if id != fresh {
            self.counters.shared += 1;
        } else if matches!(question, Question::Subscription(_)) {
            self.launch(now, id, question.first_request(self.has_qos));
        } else {
            self.queue.insert(id);
            self.launch_queued(now);
        }
    }

    pub(crate) fn launch_queued(&mut self, now: Instant) {
        while self.sa.is_some()
            && self.flights.len() < self.settings.most_outstanding + self.subscribing().count()
            && let Some(id) = self.queue.pop_first()
        {
            self.launch(now, id, self.queries[&id].question.first_request(self.has_qos));
        }
    }

    /// Sends a query's next request, in place of any earlier one.
    pub(crate) fn launch(&mut self, now: Instant, id: QueryId, request: SaMad) {
        let tag = self.fresh_tag();
        let (Some(sent_to), Some(query)) = (self.sa, self.queries.get_mut(&id)) else { return };
        let earlier = query.flight.replace(tag);
        self.end_flight(earlier);
        self.counters.path_queries += u64::from(matches!(request.records, Records::Paths(_)));
        let flight = Flight {
            query: id,
            request,
            sent_to,
            attempts: 0,
            resend_at: now,
            silences: 0,
            redirects: 0,
            found_busy: false,
        };
        self.flights.insert(tag, flight);
        self.attempt(now, tag);
    }

    pub(crate) fn fresh_tag(&mut self) -> Tag {
        loop {
            self.last_tag = Tag(self.last_tag.0.wrapping_add(0x100));
            if !self.flights.contains_key(&self.last_tag) {
                return self.last_tag;
            }
        }
    }

    pub(crate) fn attempt(&mut self, now: Instant, tag: Tag) {
        let Some(flight) = self.flights.get_mut(&tag) else { return };
        flight.sent_to = self.redirect.or(self.sa).unwrap_or(flight.sent_to);
        flight.request.transaction_id = tag.transaction_id(flight.attempts);
        self.counters.resent += u64::from(flight.attempts > 0);
        flight.attempts = flight.attempts.saturating_add(1);
        let (peer, bytes) = (flight.sent_to, flight.request.encode());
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
        let Some(flight) = self.flights.get_mut(&tag) else { return };
        let growth = 1.5_f64.powf(f64::from(flight.attempts - 1));
        let longest = self.settings.longest_resend.as_secs_f64() / (1. + JITTER);
        let pause = (self.settings.first_resend.as_secs_f64() * growth).min(longest);
        let pause = pause * self.random.random_range(1. - JITTER..1. + JITTER);
        self.resends.remove(&(flight.resend_at, tag));
        flight.resend_at = now + Duration::from_secs_f64(pause);
        self.resends.insert((flight.resend_at, tag));
    }

    pub(crate) fn resend_unanswered(&mut self, now: Instant) {
        while let Some(&(_, tag)) = self.resends.first().filter(|(at, _)| *at <= now) {
            let flight = self.flights.get_mut(&tag).expect("a resend ends with its flight");
            flight.silences = flight.silences.saturating_add(1);
            if flight.silences >= MAX_SILENCES {
                flight.found_busy = false;
                self.redirect.take_if(|redirect| *redirect == flight.sent_to);
            }
            self.attempt(now, tag);
        }
    }

    fn end_flight(&mut self, tag: Option<Tag>) {
        if let Some((tag, flight)) = tag.and_then(|tag| self.flights.remove_entry(&tag)) {
            self.resends.remove(&(flight.resend_at, tag));
        }
    }

    /// Puts them back at the head of the queue. Answers to what they sent no longer count.
    pub(crate) fn requeue_flights(&mut self) {
        self.resends.clear();
        for flight in std::mem::take(&mut self.flights).into_values() {
            self.queries.entry(flight.query).and_modify(|query| query.flight = None);
            self.queue.insert(flight.query);
        }
    }

    pub(crate) fn expire_waiters(&mut self, now: Instant) {
        while let Some(&(at, id, waiter)) = self.deadlines.first().filter(|(at, ..)| *at <= now) {
            self.deadlines.remove(&(at, id, waiter));
            let error = self.cause_of_delay(&self.queries[&id]);
            let query = self.queries.get_mut(&id).expect("a deadline ends with its query");
            let waiter = query.waiters.remove(&waiter).and_then(|(_, waiter)| waiter);
            if query.waiters.is_empty() {
                self.remove(id);
            }
            match waiter {
                Some(waiter) => self.answer(waiter, Err(error)),
                None => self.resubscribe_at = Some(now),
            }
        }
    }

    fn cause_of_delay(&self, query: &Query<W>) -> SaError {
        match (query.flight.map(|tag| &self.flights[&tag]), query.question) {
            _ if self.sa.is_none() => SaError::NoSm,
            (Some(flight), Question::Paths(key))
                if matches!(flight.request.records, Records::Nodes(_)) =>
            {
                key.no_path()
            }
            (Some(flight), _) if flight.found_busy => SaError::NoResources,
            (None, _) if self.last_busy >= Some(query.asked) => SaError::NoResources,
            _ => SaError::TimedOut,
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
        self.shared.remove(&query.question);
        self.queue.remove(&id);
        self.end_flight(query.flight);
        let callers = query.waiters.into_iter().filter_map(|(waiter_id, (deadline, waiter))| {
            self.deadlines.remove(&(deadline, id, waiter_id));
            waiter
        });
        callers.collect()
    }
}
