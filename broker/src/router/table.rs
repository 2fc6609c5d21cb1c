//! The router's connection records, with indices by owner, by comm ID and by the peer's queue pair.
//!
//! Every change goes through `Table`, which keeps the indices right and queues the record's key for
//! the journal.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, Hash};

use ibcm_cm_core::{Origin, State, Via};
use ibcm_mad::{CommId, Guid, Qpn};

use super::record::{Peer, Record};
use crate::Slot;

/// Names a record.
pub type RecordKey = u64;

#[derive(Default)]
pub(super) struct Table {
    /// The flag is set while an older record has the same entry in `by_peer_queue_pair`.
    records: foldhash::HashMap<RecordKey, (Record, bool)>,
    /// An empty set is kept, so that its allocation is reused.
    by_owner: foldhash::HashMap<Slot, foldhash::HashSet<RecordKey>>,
    indices: Indices,
    pub changed: VecDeque<RecordKey>,
    last_key: RecordKey,
}

/// The keys that peers choose are hashed with SipHash, so that they cannot be made to collide.
#[derive(Default)]
struct Indices {
    by_our_id: foldhash::HashMap<CommId, RecordKey>,
    by_peer_id: HashMap<(Origin, CommId), RecordKey>,
    by_peer_queue_pair: HashMap<(Origin, Guid, Qpn), RecordKey>,
}

/// A record's index keys: our comm ID, the peer's comm ID, and the peer's queue pair for as long as
/// the connection lasts.
#[derive(Clone, Copy, Default)]
struct Listing(Option<CommId>, Option<Peer>, Option<Peer>);

impl Listing {
    fn of(record: &Record) -> Self {
        let connected = record.peer.filter(|_| record.state != State::TimeWait);
        Self(record.ours.map(|(id, _)| id), record.peer, connected)
    }
}

impl Indices {
    /// Updates the index entries that differ. Returns whether an older record has the queue pair.
    fn update(&mut self, key: RecordKey, old: Listing, new: Listing) -> bool {
        if old.0 != new.0 {
            unlist(&mut self.by_our_id, old.0, key);
            self.by_our_id.extend(new.0.map(|id| (id, key)));
        }
        if old.1 != new.1 {
            let name = |peer: Peer| (peer.origin, peer.id);
            unlist(&mut self.by_peer_id, old.1.map(name), key);
            self.by_peer_id.extend(new.1.map(|peer| (name(peer), key)));
        }
        old.2 != new.2 && {
            let name = |peer: Peer| (peer.origin, peer.node_guid, peer.qpn);
            unlist(&mut self.by_peer_queue_pair, old.2.map(name), key);
            new.2.is_some_and(|peer| {
                *self.by_peer_queue_pair.entry(name(peer)).or_insert(key) != key
            })
        }
    }
}

/// Removes an index entry, unless a newer record has taken it over.
fn unlist<N: Eq + Hash>(
    index: &mut HashMap<N, RecordKey, impl BuildHasher>,
    name: Option<N>,
    key: RecordKey,
) {
    if let Some(Entry::Occupied(entry)) = name.map(|name| index.entry(name))
        && *entry.get() == key
    {
        entry.remove();
    }
}

impl Table {
    pub fn add(&mut self, record: Record) -> RecordKey {
        self.put(self.last_key + 1, record);
        self.last_key
    }

    pub fn put(&mut self, key: RecordKey, record: Record) {
        self.last_key = self.last_key.max(key);
        self.by_owner.entry(record.owner).or_default().insert(key);
        let is_unlisted = self.indices.update(key, Listing::default(), Listing::of(&record));
        self.records.insert(key, (record, is_unlisted));
        self.changed.push_back(key);
    }

    pub fn remove(&mut self, key: RecordKey) {
        let Some((record, _)) = self.records.remove(&key) else { return };
        let owned = self.by_owner.entry(record.owner).or_default();
        owned.remove(&key);
        if owned.is_empty() {
            owned.shrink_to(64);
        }
        self.indices.update(key, Listing::of(&record), Listing::default());
        self.changed.push_back(key);
    }

    pub fn change(&mut self, key: RecordKey, change: impl FnOnce(&mut Record)) {
        let Some((record, is_unlisted)) = self.records.get_mut(&key) else { return };
        let mut old = Listing::of(record);
        old.2.take_if(|_| *is_unlisted);
        change(record);
        *is_unlisted = self.indices.update(key, old, Listing::of(record));
        self.changed.push_back(key);
    }

    pub fn get(&self, key: RecordKey) -> Option<&Record> {
        self.records.get(&key).map(|(record, _)| record)
    }

    pub fn len(&self) -> usize {
        self.records.len()
    }

    pub fn is_empty(&self) -> bool {
        let Indices { by_our_id, by_peer_id, by_peer_queue_pair } = &self.indices;
        let indices = [by_our_id.len(), by_peer_id.len(), by_peer_queue_pair.len()];
        self.records.is_empty() && self.owners().next().is_none() && indices == [0; 3]
    }

    pub fn count_of(&self, owner: Slot) -> usize {
        self.by_owner.get(&owner).map_or(0, |keys| keys.len())
    }

    /// The keys of a client's records, oldest first.
    pub fn keys_of(&self, owner: Slot) -> Vec<RecordKey> {
        let mut keys: Vec<_> = self.by_owner.get(&owner).into_iter().flatten().copied().collect();
        keys.sort_unstable();
        keys
    }

    pub fn owners(&self) -> impl Iterator<Item = Slot> {
        self.by_owner.iter().filter(|(_, keys)| !keys.is_empty()).map(|(&owner, _)| owner)
    }

    pub fn with_our_id(&self, id: CommId) -> Option<(RecordKey, &Record)> {
        self.entry(self.indices.by_our_id.get(&id))
    }

    pub fn with_peer_id(&self, via: &Via, id: CommId) -> Option<(RecordKey, &Record)> {
        via.origins().find_map(|origin| self.at(origin, id))
    }

    pub fn at(&self, origin: Origin, id: CommId) -> Option<(RecordKey, &Record)> {
        self.entry(self.indices.by_peer_id.get(&(origin, id)))
    }

    pub fn with_queue_pair(&self, via: &Via, guid: Guid, qpn: Qpn) -> Option<(RecordKey, &Record)> {
        self.entry(
            via.origins().find_map(|at| self.indices.by_peer_queue_pair.get(&(at, guid, qpn))),
        )
    }

    fn entry(&self, key: Option<&RecordKey>) -> Option<(RecordKey, &Record)> {
        key.map(|key| (*key, &self.records[key].0))
    }
}
