//! An ID's multicast groups: the public calls. `runtime::groups` joins and attaches them.

use std::time::Duration;

use super::id::{EventKind, Id};
use crate::{Address, Group, Result};

impl Id {
    /// Starts joining the group at a multicast IP address or GID, whose port does not count. On
    /// InfiniBand, a wildcard has the subnet administrator make a new group.
    ///
    /// The ID must be for datagrams, and have a device. Attach its queue pair first.
    ///
    /// # Errors
    ///
    /// [`AddressInUse`](crate::ErrorKind::AddressInUse) if the ID has joined that group already,
    /// and [`WrongState`](crate::ErrorKind::WrongState) if it has no device or is not for
    /// datagrams.
    #[doc(alias = "rdma_join_multicast")]
    pub fn join(&self, group: impl Into<Address>, timeout: Duration) -> Result<()> {
        self.join_as(group.into(), false, timeout)
    }

    /// Starts joining a group for sending only: the queue pair receives nothing of the group. It
    /// fails as [`join`](Self::join) does.
    #[doc(alias = "rdma_join_multicast_ex")]
    pub fn join_send_only(&self, group: impl Into<Address>, timeout: Duration) -> Result<()> {
        self.join_as(group.into(), true, timeout)
    }

    /// Leaves a group and detaches the queue pair, or cancels the join. No event follows.
    ///
    /// It fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if the ID has not joined that
    /// group.
    #[doc(alias = "rdma_leave_multicast")]
    pub fn leave(&self, group: impl Into<Address>) -> Result<()> {
        let _call = self.begin_call()?;
        self.runtime().leave(self.key(), group.into())
    }

    /// A group as it is now, once it has been joined.
    pub fn group(&self, group: impl Into<Address>) -> Option<Group> {
        self.runtime().group(self.key(), group.into())
    }

    fn join_as(&self, group: Address, send_only: bool, timeout: Duration) -> Result<()> {
        let (call, group) = (self.begin_call()?, group.with_port(0));
        self.runtime().join(self.key(), group, send_only, timeout)?;
        call.complete(|event| matches!(event, EventKind::Joined(about, _) | EventKind::JoinError(about, _) if *about == group))
    }
}
