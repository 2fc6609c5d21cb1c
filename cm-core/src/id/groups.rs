//! The events of an ID's multicast groups. The host keeps the memberships themselves, and the owner
//! reports their outcomes here, so that they are queued with the ID's other events.

use ibcm_mcast::Group;

use crate::id::{Address, Event, IdKey, Manager};

impl<F, T: Default, C: Default> Manager<F, T, C> {
    /// Reports the outcome of a join. It replaces any unread event about the same group.
    pub fn joined(&mut self, key: IdKey, address: Address, outcome: Result<Group, F>) {
        self.left(key, address);
        self.report(
            key,
            match outcome {
                Ok(group) => Event::Joined(address, group),
                Err(failure) => Event::JoinFailed(address, failure),
            },
        );
    }

    /// Discards the unread events about a group that the ID has left.
    pub fn left(&mut self, key: IdKey, address: Address) {
        self.discard_events_if(key, |event| {
            matches!(event, Event::Joined(about, _) | Event::JoinFailed(about, _) if *about == address)
        });
    }
}
