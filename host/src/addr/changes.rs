//! Subscribes to the kernel's announcements about addresses, bonds and RDMA devices.
//!
//! `LocalHost` reads them to empty its caches, to report a removed address or a failover, and to
//! look for devices that have come or gone.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use ibcm_sys::Private;
use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{LinkAttribute, LinkEvent};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_KOBJECT_UEVENT;

use crate::addr::netlink;

/// The rtnetlink groups for links, IPv4 addresses, IPv4 routes, IPv6 addresses and IPv6 routes.
const ROUTING_GROUPS: [u32; 5] = [1, 5, 7, 9, 11];
const KERNEL_UEVENTS: u32 = 1;

/// Something that has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Change {
    /// An interface has lost this address.
    AddressRemoved(IpAddr),
    /// The bond with this index has moved to another slave.
    Failover(u32),
    /// Anything else about links, addresses or routes.
    Network,
    /// An RDMA device or one of its nodes may have come or gone.
    Devices,
}

/// Watches for changes in the network namespace where it was opened. It needs no privilege.
pub struct ChangeWatch {
    routing: Private<Socket>,
    devices: Private<Socket>,
}

fn own_address(message: &AddressMessage) -> Option<IpAddr> {
    // On a point-to-point link, `Address` is the peer's address and `Local` is ours.
    let rank = |attribute: &AddressAttribute| match *attribute {
        AddressAttribute::Local(ip) => Some((0, ip)),
        AddressAttribute::Address(ip) => Some((1, ip)),
        _ => None,
    };
    message.attributes.iter().filter_map(rank).min().map(|(_, ip)| ip)
}

fn routing_change(message: &RouteNetlinkMessage) -> Change {
    match message {
        RouteNetlinkMessage::DelAddress(gone) => {
            own_address(gone).map_or(Change::Network, Change::AddressRemoved)
        }
        RouteNetlinkMessage::NewLink(link)
            if link.attributes.contains(&LinkAttribute::Event(LinkEvent::BondingFailover)) =>
        {
            Change::Failover(link.header.index)
        }
        _ => Change::Network,
    }
}

impl ChangeWatch {
    /// Subscribes to routing events and to the kernel's uevents.
    pub fn open() -> io::Result<Self> {
        let (routing, mut devices) =
            (netlink::open()?, Private::open(|| Socket::new(NETLINK_KOBJECT_UEVENT))?);
        ROUTING_GROUPS.into_iter().try_for_each(|group| routing.add_membership(group))?;
        devices.bind_auto()?;
        devices.set_non_blocking(true)?;
        devices.add_membership(KERNEL_UEVENTS)?;
        Ok(Self { routing, devices })
    }

    /// While either is readable, [`take`](Self::take) has work.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.routing.as_fd(), self.devices.as_fd()]
    }

    /// Reads the pending changes. A read error, such as an overflow of the socket, is reported as
    /// [`Change::Network`] or [`Change::Devices`], because events may have been lost.
    pub fn take(&self) -> Vec<Change> {
        const AT_ONCE: usize = 256;
        let has_any = |outcome: &io::Result<_>| {
            !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
        };
        let routing = std::iter::repeat_with(|| {
            netlink::read(&self.routing).map(|message| Some(routing_change(&message)))
        });
        let routing =
            routing.take_while(has_any).map(|change| change.unwrap_or(Some(Change::Network)));
        let devices = std::iter::repeat_with(|| {
            let mut text = Vec::with_capacity(4096);
            self.devices.recv(&mut text, 0)?;
            let is_rdma = text
                .split(|&byte| byte == 0)
                .any(|field| field.starts_with(b"SUBSYSTEM=infiniband"));
            Ok(is_rdma.then_some(Change::Devices))
        });
        let devices =
            devices.take_while(has_any).map(|change| change.unwrap_or(Some(Change::Devices)));
        routing.take(AT_ONCE).chain(devices.take(AT_ONCE)).flatten().collect()
    }
}
