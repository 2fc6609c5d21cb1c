//! Answers to path queries, until they expire.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use ibcm_mad::Gid;
use ibcm_mad::sa::PathRecord;

use crate::SaError;
use crate::question::PathKey;

pub(crate) type Outcome = Result<Arc<[PathRecord]>, SaError>;

pub(crate) struct Entry {
    pub outcome: Outcome,
    pub fetched: Instant,
    pub expires: Instant,
}

#[derive(Default)]
pub(crate) struct Cache {
    entries: BTreeMap<PathKey, Entry>,
    expiries: BTreeSet<(Instant, PathKey)>,
}

impl Cache {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn get(&self, now: Instant, key: &PathKey) -> Option<&Outcome> {
        self.entries.get(key).filter(|entry| now < entry.expires).map(|entry| &entry.outcome)
    }

    /// Beyond `most` entries, the one that is closest to expiry goes.
    pub fn insert(&mut self, key: PathKey, entry: Entry, most: usize) {
        self.remove(&key);
        self.expiries.insert((entry.expires, key));
        self.entries.insert(key, entry);
        if self.entries.len() > most {
            self.remove_next_to_expire();
        }
    }

    /// Drops the entries for `destination` whose time of fetching is `outdated`.
    pub fn forget(&mut self, destination: Gid, outdated: impl Fn(Instant) -> bool) {
        let keys: Vec<_> = (self.entries.range(PathKey::first_for(destination)..))
            .take_while(|(key, _)| key.destination == destination)
            .filter_map(|(key, entry)| outdated(entry.fetched).then_some(*key))
            .collect();
        keys.iter().for_each(|key| self.remove(key));
    }

    pub fn next_expiry(&self) -> Option<Instant> {
        self.expiries.first().map(|&(expires, _)| expires)
    }

    pub fn expire(&mut self, now: Instant) {
        while self.next_expiry().is_some_and(|expires| expires <= now) {
            self.remove_next_to_expire();
        }
    }

    fn remove_next_to_expire(&mut self) {
        if let Some((_, key)) = self.expiries.pop_first() {
            self.entries.remove(&key);
        }
    }

    fn remove(&mut self, key: &PathKey) {
        if let Some(entry) = self.entries.remove(key) {
            self.expiries.remove(&(entry.expires, *key));
        }
    }
}
