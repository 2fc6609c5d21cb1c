//! The records, and the names by which they are found.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::Hash;

use ibcm_cm_core::{Origin, State, Via};
use ibcm_mad::{CommId, Guid, Qpn};

use super::Record;
use crate::Slot;

/// Names a record.
pub type RecordKey = u64;

#[derive(Default)]
pub(super) struct Table {
    records: HashMap<RecordKey, Record>,
    by_owner: BTreeMap<Slot, BTreeSet<RecordKey>>,
    by_our_id: HashMap<CommId, RecordKey>,
    by_peer_id: HashMap<(Origin, CommId), RecordKey>,
    by_peer_queue_pair: HashMap<(Origin, Guid, Qpn), RecordKey>,
    pub changed: BTreeSet<RecordKey>,
    last_key: RecordKey,
}

/// A name may be a newer record's by now.
fn unlist<N: Eq + Hash>(index: &mut HashMap<N, RecordKey>, name: N, key: RecordKey) {
    if index.get(&name) == Some(&key) {
        index.remove(&name);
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
        self.by_our_id.extend(record.ours.map(|(id, _)| (id, key)));
        if let Some(peer) = record.peer {
            self.by_peer_id.insert((peer.origin, peer.id), key);
            if record.state != State::TimeWait {
                self.by_peer_queue_pair
                    .entry((peer.origin, peer.node_guid, peer.qpn))
                    .or_insert(key);
            }
        }
        self.records.insert(key, record);
        self.changed.insert(key);
    }

    pub fn take(&mut self, key: RecordKey) -> Option<Record> {
        let record = self.records.remove(&key)?;
        let owned = self.by_owner.entry(record.owner).or_default();
        owned.remove(&key);
        if owned.is_empty() {
            self.by_owner.remove(&record.owner);
        }
        record.ours.inspect(|&(id, _)| unlist(&mut self.by_our_id, id, key));
        if let Some(peer) = record.peer {
            unlist(&mut self.by_peer_id, (peer.origin, peer.id), key);
            unlist(&mut self.by_peer_queue_pair, (peer.origin, peer.node_guid, peer.qpn), key);
        }
        self.changed.insert(key);
        Some(record)
    }

    pub fn change(&mut self, key: RecordKey, change: impl FnOnce(&mut Record)) {
        if let Some(mut record) = self.take(key) {
            change(&mut record);
            self.put(key, record);
        }
    }

    pub fn get(&self, key: RecordKey) -> Option<&Record> {
        self.records.get(&key)
    }

    pub fn len(&self) -> usize {
        self.records.len()
    }

    pub fn is_empty(&self) -> bool {
        let indices = [self.by_our_id.len(), self.by_peer_id.len(), self.by_peer_queue_pair.len()];
        self.records.is_empty() && self.by_owner.is_empty() && indices == [0; 3]
    }

    pub fn count_of(&self, owner: Slot) -> usize {
        self.by_owner.get(&owner).map_or(0, BTreeSet::len)
    }

    pub fn keys_of(&self, owner: Slot) -> impl Iterator<Item = RecordKey> {
        self.by_owner.get(&owner).into_iter().flatten().copied()
    }

    pub fn owners(&self) -> impl Iterator<Item = Slot> {
        self.by_owner.keys().copied()
    }

    pub fn with_our_id(&self, id: CommId) -> Option<(RecordKey, &Record)> {
        self.entry(self.by_our_id.get(&id))
    }

    pub fn with_peer_id(&self, via: &Via, id: CommId) -> Option<(RecordKey, &Record)> {
        via.origins().find_map(|origin| self.at(origin, id))
    }

    pub fn at(&self, origin: Origin, id: CommId) -> Option<(RecordKey, &Record)> {
        self.entry(self.by_peer_id.get(&(origin, id)))
    }

    pub fn with_queue_pair(&self, via: &Via, guid: Guid, qpn: Qpn) -> Option<(RecordKey, &Record)> {
        self.entry(via.origins().find_map(|at| self.by_peer_queue_pair.get(&(at, guid, qpn))))
    }

    fn entry(&self, key: Option<&RecordKey>) -> Option<(RecordKey, &Record)> {
        key.map(|key| (*key, &self.records[key]))
    }
}
