//! The events that tell each user how its join went, and the queue that `Memberships::poll_event`
//! drains. A user that leaves has its unread events withdrawn.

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
    positions: HashMap<W, VecDeque<u64>>,
}

impl<W: Copy + Eq + Hash> Events<W> {
    pub fn new() -> Self {
        Self { queue: BTreeMap::new(), positions: HashMap::new() }
    }

    pub fn push(&mut self, user_id: W, event: Event) {
        let position = self.queue.last_key_value().map_or(0, |(last, _)| last + 1);
        self.queue.insert(position, (user_id, event));
        self.positions.entry(user_id).or_default().push_back(position);
    }

    pub fn pop(&mut self) -> Option<(W, Event)> {
        let (_, (user_id, event)) = self.queue.pop_first()?;
        let positions = self.positions.get_mut(&user_id).expect("every event has a position");
        positions.pop_front();
        if positions.is_empty() {
            self.positions.remove(&user_id);
        }
        Some((user_id, event))
    }

    pub fn withdraw(&mut self, user_id: &W) {
        for position in self.positions.remove(user_id).unwrap_or_default() {
            self.queue.remove(&position);
        }
    }
}
