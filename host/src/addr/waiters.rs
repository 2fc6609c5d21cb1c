//! A set of waiters for addresses to resolve, each with its own deadline. Both `neighbours` and
//! `ipoib::lookups` keep theirs in it.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::time::Instant;

use ibcm_sys::{Timer, TimerHeap};

/// A waiter's deadline, and its number in the order of arrival, which settles ties.
type Deadline = (Instant, u64);

/// Waiters of type `W`, by the `K` that they wait for.
pub(crate) struct Waiters<K, W> {
    by_key: HashMap<K, BTreeMap<Deadline, (Option<Timer>, W)>>,
    timers: TimerHeap<K, Deadline>,
    arrivals: u64,
}

impl<K: Copy + Eq + Hash, W> Waiters<K, W> {
    pub fn new() -> Self {
        Self { by_key: HashMap::new(), timers: TimerHeap::default(), arrivals: 0 }
    }

    pub fn len(&self) -> usize {
        self.timers.len()
    }

    pub fn is_empty(&self) -> bool {
        self.timers.is_empty()
    }

    pub fn contains(&self, key: K) -> bool {
        self.by_key.contains_key(&key)
    }

    pub fn keys(&self) -> impl Iterator<Item = K> {
        self.by_key.keys().copied()
    }

    pub fn insert(&mut self, key: K, deadline: Instant, waiter: W) {
        self.arrivals += 1;
        let (deadline, mut timer) = ((deadline, self.arrivals), None);
        self.timers.set(&mut timer, Some(deadline), key);
        self.by_key.entry(key).or_default().insert(deadline, (timer, waiter));
    }

    /// Takes all that wait for `key`, the one with the earliest deadline first.
    pub fn remove(&mut self, key: K) -> Vec<W> {
        let mut removed = Vec::new();
        for (mut timer, waiter) in self.by_key.remove(&key).unwrap_or_default().into_values() {
            self.timers.stop(&mut timer);
            removed.push(waiter);
        }
        removed
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.timers.first().map(|((deadline, _), _)| deadline)
    }

    /// Takes the next waiter whose deadline has come.
    pub fn pop_expired(&mut self, now: Instant) -> Option<(K, W)> {
        let (deadline, key) = self.timers.first().filter(|((at, _), _)| *at <= now)?;
        let waiters = self.by_key.get_mut(&key).expect("a timer ends with its key");
        let (mut timer, waiter) = waiters.remove(&deadline).expect("a timer ends with its waiter");
        self.timers.stop(&mut timer);
        if waiters.is_empty() {
            self.by_key.remove(&key);
        }
        Some((key, waiter))
    }
}
