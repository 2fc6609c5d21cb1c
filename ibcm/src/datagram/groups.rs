//! A socket's multicast groups.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;

use super::Datagram;
use crate::cm::EventKind;
use crate::connection::Life;
use crate::errand::{Errand, Progress};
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
    pub fn join(&self, group: impl Into<Address>) -> Result<Group> {
        self.join_as(group.into(), false)
    }

    /// Joins a group for sending only, as the first [`send_to`](Self::send_to) would.
    pub fn join_send_only(&self, group: impl Into<Address>) -> Result<Group> {
        self.join_as(group.into(), true)
    }

    /// Leaves a group, however it was joined.
    pub fn leave(&self, group: impl Into<Address>) -> Result<()> {
        self.life.require_open()?;
        let _no_join_meanwhile = self.channel.lock();
        let group = group.into();
        self.sends_only_to.lock().remove(&group.with_port(0));
        self.home.leave(group).map_err(|error| error.during("leave", group))
    }

    fn join_as(&self, address: Address, send_only: bool) -> Result<Group> {
        self.life.require_open()?;
        let (channel, address) = (self.channel.lock(), address.with_port(0));
        let joined = self.start_join(address, send_only).and_then(|progress| match progress {
            Break(group) => Ok(group),
            Continue(joining) => joining.finish(&channel),
        });
        joined.map_err(|error| error.during("join", address))
    }

    /// The caller sees to it that no other join is under way.
    pub(crate) fn start_join(&self, address: Address, send_only: bool) -> Progress<Joining> {
        if let Some(group) = self.home.group(address) {
            if send_only || !self.sends_only_to.lock().remove(&address) {
                return Ok(Break(group));
            }
            self.home.leave(address)?;
        }
        if send_only {
            self.home.join_send_only(address, self.options.timeout)?;
            self.sends_only_to.lock().insert(address);
        } else {
            self.sends_only_to.lock().remove(&address);
            self.home.join(address, self.options.timeout)?;
        }
        Ok(Continue(Joining { address, life: self.life.clone() }))
    }
}

/// Awaits the end of a join.
pub(crate) struct Joining {
    address: Address,
    life: Arc<Life>,
}

impl Errand for Joining {
    type Output = Group;

    fn advance(self, event: Option<EventKind>) -> Progress<Self> {
        match event {
            Some(EventKind::Joined(about, group)) if about == self.address => Ok(Break(group)),
            Some(EventKind::JoinError(about, error)) if about == self.address => Err(error),
            Some(EventKind::DeviceRemoval) => self.life.require_open().map(|()| Continue(self)),
            // Other groups' moves have been followed already.
            _ => Ok(Continue(self)),
        }
    }
}
