//! An ID's multicast groups, and its queue pair's attachment to them.

use std::collections::HashMap;
use std::task::Poll;
use std::time::Duration;

use ibcm_datapath::Attachment;
use ibcm_host::Joining;

use super::{EventKind, Id, IdKey};
use crate::runtime::Runtime;
use crate::{Address, Error, ErrorKind, Group, Result};

/// By ID, and then by the group's address with no port.
pub(crate) type Memberships = HashMap<IdKey, HashMap<Address, Membership>>;

#[derive(Default)]
pub(crate) struct Membership {
    send_only: bool,
    group: Option<Group>,
    attachment: Option<Attachment>,
}

impl Id {
    /// Starts joining the group at a multicast IP address or GID, whose port does not count. On
    /// InfiniBand, a wildcard has the subnet administrator make a new group.
    ///
    /// The ID must be for datagrams, and have a device. Attach its queue pair first.
    pub fn join(&self, group: impl Into<Address>, timeout: Duration) -> Result<()> {
        self.join_as(group.into(), false, timeout)
    }

    /// Likewise, for sending only: the queue pair receives nothing of the group.
    pub fn join_send_only(&self, group: impl Into<Address>, timeout: Duration) -> Result<()> {
        self.join_as(group.into(), true, timeout)
    }

    /// Leaves a group and detaches the queue pair, or cancels the join. No event follows.
    pub fn leave(&self, group: impl Into<Address>) -> Result<()> {
        let _turn = self.take_turn()?;
        let (runtime, group) = (self.runtime(), group.into().with_port(0));
        let mut all = runtime.memberships.lock();
        let membership = all.get_mut(&self.key()).and_then(|groups| groups.remove(&group));
        drop(membership.ok_or_else(|| {
            Error::new(ErrorKind::InvalidInput, "that group has not been joined")
        })?);
        runtime.host.leave(self.key(), group);
        self.call(|manager, _| manager.left(self.key(), group));
        Ok(())
    }

    /// A group as it is now, once it has been joined.
    pub fn group(&self, group: impl Into<Address>) -> Option<Group> {
        self.runtime().memberships.lock().get(&self.key())?.get(&group.into().with_port(0))?.group
    }

    fn join_as(&self, group: Address, send_only: bool, timeout: Duration) -> Result<()> {
        let (runtime, group) = (self.runtime(), group.with_port(0));
        let turn = self.take_turn()?;
        let (port, local, terms) = runtime.datagram_terms(self.key())?;
        let mut all = runtime.memberships.lock();
        let space =
            self.call(|manager, _| manager.kind(self.key())).ok_or_else(Error::stopped)?.port_space;
        let groups = all.entry(self.key()).or_default();
        if groups.contains_key(&group) {
            return Err(Error::new(ErrorKind::AddressInUse, "that group has been joined already"));
        }
        let joining = Joining { group, port, local, space, terms, send_only };
        let answer = runtime.host.join(self.key(), &joining, timeout)?;
        groups.insert(group, Membership { send_only, ..Membership::default() });
        drop(all);
        if let Poll::Ready(joined) = answer {
            runtime.follow_group(self.key(), group, Ok(joined));
        }
        turn.complete(|event| matches!(event, EventKind::Joined(about, _) | EventKind::JoinError(about, _) if *about == group))
    }
}

impl Runtime {
    /// Moves the queue pair to the group as it is now, whether or not anyone reads the event.
    pub(crate) fn follow_group(
        &self,
        key: IdKey,
        address: Address,
        outcome: ibcm_host::Result<Group>,
    ) {
        let mut all = self.memberships.lock();
        let Some(groups) = all.get_mut(&key) else { return };
        let Some(membership) = groups.get_mut(&address) else { return };
        let queue_pair = self.with(|state, _| state.queue_pairs.get(&key).cloned());
        let outcome = outcome.and_then(|group| {
            // First, as devices know an attachment by its GID.
            membership.attachment = None;
            let receiver = queue_pair.filter(|_| !membership.send_only);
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
        self.with(|state, _| state.manager.joined(key, address, outcome));
    }

    pub(crate) fn leave_all(&self, key: IdKey) {
        let groups = self.memberships.lock().remove(&key);
        groups
            .into_iter()
            .flat_map(HashMap::into_keys)
            .for_each(|group| self.host.leave(key, group));
    }
}
