//! Answers to path queries, failures included, until they expire. `receive` fills the cache, and
//! `SaClient::paths` reads it.
//!
//! It is not an [`ibcm_sys::Cache`], because each trap drops one destination's entries, and must
//! not cost a search of them all.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ibcm_mad::Gid;
use ibcm_mad::sa::PathRecord;
use ibcm_sys::{Timer, TimerHeap};

use crate::SaError;
use crate::requests::PathKey;

pub(crate) type Outcome = Result<Arc<[PathRecord]>, SaError>;

struct Entry {
    outcome: Outcome,
    fetched: Instant,
    expiry: Option<Timer>,
}

#[derive(Default)]
pub(crate) struct PathCache {
    entries: BTreeMap<PathKey, Entry>,
    expiries: TimerHeap<PathKey, Instant>,
}

impl PathCache {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn get(&self, now: Instant, key: &PathKey) -> Option<&Outcome> {
        let entry = self.entries.get(key)?;
        (now < self.expiries.time(entry.expiry?)).then_some(&entry.outcome)
    }

    pub fn insert(&mut self, now: Instant, key: PathKey, outcome: Outcome, lifetime: Duration) {
        self.remove(&key);
        let mut expiry = None;
        self.expiries.set(&mut expiry, Some(now + lifetime), key);
        self.entries.insert(key, Entry { outcome, fetched: now, expiry });
    }

    /// Drops the entries that are closest to expiry, until at most `capacity` are left.
    pub fn shrink_to(&mut self, capacity: usize) {
        while let Some((_, key)) = self.expiries.first().filter(|_| self.entries.len() > capacity) {
            self.remove(&key);
        }
    }

    /// Drops the entries for `destination` whose time of fetching is `outdated`.
    pub fn invalidate(&mut self, destination: Gid, outdated: impl Fn(Instant) -> bool) {
        let keys: Vec<_> = (self.entries.range(PathKey::first_for(destination)..))
            .take_while(|(key, _)| key.destination == destination)
            .filter_map(|(key, entry)| outdated(entry.fetched).then_some(*key))
            .collect();
        for key in keys {
            self.remove(&key);
        }
    }

    pub fn next_expiry(&self) -> Option<Instant> {
        self.expiries.first().map(|(expires, _)| expires)
    }

    pub fn expire(&mut self, now: Instant) {
        while let Some(key) = self.expiries.due(now) {
            self.remove(&key);
        }
    }

    fn remove(&mut self, key: &PathKey) {
        if let Some(mut entry) = self.entries.remove(key) {
            self.expiries.stop(&mut entry.expiry);
        }
    }
}
