//! An ID's multicast groups. The host joins a group, and this file then attaches the ID's queue
//! pair to it and reports the event. Attaching is slow, so the groups have a lock of their own.

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use ibcm_cm_core::id::IdKey;
use ibcm_host::JoinRequest;
use ibcm_sys::Mutex;

use super::entry::{Membership, Memberships};
use super::step::Runtime;
use crate::{Address, Error, ErrorKind, Group, PortError, Result};

impl Runtime {
    fn groups(&self, key: IdKey) -> Option<Arc<Mutex<Memberships>>> {
        self.lock().ids.data(key).ok()?.groups.clone()
    }

    /// A group as it is now, once it has been joined.
    pub fn group(&self, key: IdKey, group: Address) -> Option<Group> {
        self.groups(key)?.lock().get(&group.with_port(0))?.group
    }

    /// Starts joining the group at an address with no port. An event follows.
    pub fn join(
        &self,
        key: IdKey,
        group: Address,
        send_only: bool,
        timeout: Duration,
    ) -> Result<()> {
        let (port, local, terms) = self.datagram_params(key)?;
        let groups = self.lock().entry(key)?.groups.get_or_insert_default().clone();
        let mut groups = groups.lock();
        // If the ID is destroyed after this, that waits for the lock and then leaves the group.
        let space = self.lock().ids.kind(key).ok_or_else(Error::stopped)?.port_space;
        if groups.contains_key(&group) {
            return Err(Error::new(ErrorKind::AddressInUse, "that group has been joined already"));
        }
        let request = JoinRequest { group, port, local, space, terms, send_only };
        let answer = self.host.join(key, &request, timeout)?;
        groups.insert(group, Membership { send_only, ..Membership::default() });
        drop(groups);
        if let Poll::Ready(joined) = answer {
            self.follow_group(key, group, Ok(joined));
        }
        Ok(())
    }

    /// Leaves a group and detaches the queue pair, or cancels the join.
    pub fn leave(&self, key: IdKey, group: Address) -> Result<()> {
        let not_joined = || Error::new(ErrorKind::InvalidInput, "that group has not been joined");
        let (groups, group) = (self.groups(key).ok_or_else(not_joined)?, group.with_port(0));
        let mut groups = groups.lock();
        groups.remove(&group).ok_or_else(not_joined)?;
        self.host.leave(key, group);
        self.report(|core| core.ids.left(key, group));
        Ok(())
    }

    pub(super) fn fail_groups(&self, key: IdKey, cause: impl Fn() -> PortError) {
        let joined = self.groups(key).map(|groups| Vec::from_iter(groups.lock().keys().copied()));
        joined.into_iter().flatten().for_each(|group| self.follow_group(key, group, Err(cause())));
    }

    /// Moves the queue pair to the group as it is now, whether or not anyone reads the event.
    pub(super) fn follow_group(
        &self,
        key: IdKey,
        address: Address,
        outcome: ibcm_host::Result<Group>,
    ) {
        let Some(groups) = self.groups(key) else { return };
        let mut groups = groups.lock();
        let Some(membership) = groups.get_mut(&address) else { return };
        let outcome = outcome.and_then(|group| {
            // The old attachment goes first, as devices know one by its GID.
            membership.attachment = None;
            let receiver = self.attached(key).filter(|_| !membership.send_only);
            membership.attachment =
                receiver.map(|own| own.attach_group(group.gid, group.lid)).transpose()?;
            Ok(*membership.group.insert(group))
        });
        if let Err(cause) = &outcome {
            if groups.remove(&address).is_some_and(|lost| lost.group.is_some()) {
                tracing::warn!("the group {address} is lost: {cause}");
            }
            self.host.leave(key, address);
        }
        self.report(|core| core.ids.joined(key, address, outcome));
    }
}
