//! A socket's multicast groups.

use super::Datagram;
use crate::cm::EventKind;
use crate::deadline::Deadline;
use crate::{Address, Group, Result};

pub(super) fn is_group(address: &Address) -> bool {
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

    pub(super) fn group_to_send_to(&self, address: Address) -> Result<Group> {
        self.home.group(address).map_or_else(|| self.join_send_only(address), Ok)
    }

    fn join_as(&self, address: Address, send_only: bool) -> Result<Group> {
        self.life.require_open()?;
        let (channel, address) = (self.channel.lock(), address.with_port(0));
        let join = || {
            if let Some(group) = self.home.group(address) {
                if send_only || !self.sends_only_to.lock().remove(&address) {
                    return Ok(group);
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
            // The host ends the join in time. Other groups' moves have been followed already.
            loop {
                match channel.next_by(Deadline::NEVER)?.map(|event| event.kind) {
                    Some(EventKind::Joined(about, group)) if about == address => return Ok(group),
                    Some(EventKind::JoinError(about, error)) if about == address => {
                        return Err(error);
                    }
                    Some(EventKind::DeviceRemoval) => self.life.require_open()?,
                    _ => {}
                }
            }
        };
        join().map_err(|error: crate::Error| error.during("join", address))
    }
}
