//! A socket's multicast groups. The socket's `member` ID joins them, and one call at a time waits
//! for that ID's events.

use super::Datagram;
use crate::cm::EventKind;
use crate::deadline::Deadline;
use crate::{Address, Group, Result};

pub(crate) fn is_group(address: &Address) -> bool {
    match address {
        Address::Ip(address) => {
            address.ip().is_multicast() || address.ip() == std::net::Ipv4Addr::BROADCAST
        }
        Address::Ib(address) => address.gid.to_ip().is_multicast(),
    }
}

impl Datagram {
    /// Joins the group at a multicast IP address or GID, within the options' timeout. The socket
    /// then receives all that is sent to it, whatever the port, its own datagrams too.
    ///
    /// On InfiniBand a wildcard makes a new group, whose GID the result has.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the address is no group's. On
    /// InfiniBand, [`NoSubnetManager`](crate::ErrorKind::NoSubnetManager) or
    /// [`SubnetBusy`](crate::ErrorKind::SubnetBusy) if the subnet administrator does not serve the
    /// join.
    #[doc(alias("rdma_join_multicast", "ibv_attach_mcast"))]
    pub fn join(&self, group: impl Into<Address>) -> Result<Group> {
        self.join_as(group.into(), false)
    }

    /// Joins a group for sending only, as the first [`send_to`](Self::send_to) would.
    ///
    /// It fails as [`join`](Self::join) does.
    #[doc(alias = "rdma_join_multicast_ex")]
    pub fn join_send_only(&self, group: impl Into<Address>) -> Result<Group> {
        self.join_as(group.into(), true)
    }

    /// Leaves a group, however it was joined.
    ///
    /// It fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if the group has not been
    /// joined.
    #[doc(alias("rdma_leave_multicast", "ibv_detach_mcast"))]
    pub fn leave(&self, group: impl Into<Address>) -> Result<()> {
        self.state.require_open()?;
        let _joining = self.joining.lock();
        let group = group.into();
        self.sends_only_to.lock().remove(&group.with_port(0));
        self.member.leave(group).map_err(|error| error.during("leave", group))
    }

    fn join_as(&self, address: Address, send_only: bool) -> Result<Group> {
        self.state.require_open()?;
        let (_joining, address) = (self.joining.lock(), address.with_port(0));
        let joined = self.member.runtime().block_on(self.join_alone(address, send_only));
        joined.map_err(|error| error.during("join", address))
    }

    /// Joins a group, and waits for the outcome. The caller makes sure that no other join is under
    /// way.
    pub(crate) async fn join_alone(&self, address: Address, send_only: bool) -> Result<Group> {
        if let Some(group) = self.member.group(address) {
            if send_only || !self.sends_only_to.lock().remove(&address) {
                return Ok(group);
            }
            self.member.leave(address)?;
        }
        if send_only {
            self.member.join_send_only(address, self.options.timeout)?;
            self.sends_only_to.lock().insert(address);
        } else {
            self.sends_only_to.lock().remove(&address);
            self.member.join(address, self.options.timeout)?;
        }
        loop {
            match self.member.next_event(Deadline::NEVER).await? {
                Some(EventKind::Joined(about, group)) if about == address => return Ok(group),
                Some(EventKind::JoinError(about, error)) if about == address => return Err(error),
                Some(EventKind::DeviceRemoval) => self.state.require_open()?,
                // Other groups' moves have been followed already.
                _ => {}
            }
        }
    }
}
