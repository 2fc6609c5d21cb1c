//! The events of an ID's multicast groups. The memberships themselves are the host's.

use ibcm_mcast::Group;

use crate::id::{Address, Event, IdKey, Manager};

impl<F, T: Default, C: Default> Manager<F, T, C> {
    /// Takes the host's word about a group. Only the latest is kept until it is read.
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

    /// Discards what is unread about a group.
    pub fn left(&mut self, key: IdKey, address: Address) {
        self.discard_events_if(key, |event| {
            matches!(event, Event::Joined(about, _) | Event::JoinFailed(about, _) if *about == address)
        });
    }
}
