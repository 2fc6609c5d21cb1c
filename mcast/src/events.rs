//! What users are told.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hash::Hash;

use crate::{Group, GroupError};

/// What became of a user's join.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// The port is in the group.
    Joined(Group),
    /// A new subnet manager gave the group another MLID or other settings. The group of a wildcard
    /// join may have another MGID too.
    Moved(Group),
    /// The join is over, and need not be left.
    Failed(GroupError),
}

/// A queue from which one user's events can be withdrawn without a search.
pub(crate) struct Events<W> {
    queue: BTreeMap<u64, (W, Event)>,
    places: HashMap<W, VecDeque<u64>>,
}

impl<W: Copy + Eq + Hash> Events<W> {
    pub fn new() -> Self {
        Self { queue: BTreeMap::new(), places: HashMap::new() }
    }

    pub fn push(&mut self, who: W, event: Event) {
        let place = self.queue.last_key_value().map_or(0, |(last, _)| last + 1);
        self.queue.insert(place, (who, event));
        self.places.entry(who).or_default().push_back(place);
    }

    pub fn pop(&mut self) -> Option<(W, Event)> {
        let (_, (who, event)) = self.queue.pop_first()?;
        let places = self.places.get_mut(&who).expect("every event has a place");
        places.pop_front();
        if places.is_empty() {
            self.places.remove(&who);
        }
        Some((who, event))
    }

    pub fn withdraw(&mut self, who: &W) {
        for place in self.places.remove(who).unwrap_or_default() {
            self.queue.remove(&place);
        }
    }
}
