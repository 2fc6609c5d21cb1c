//! Where datagrams go: a service that was looked up, a sender, or a group. A `Peer` holds what it
//! takes to make an address handle, and the socket caches the handles.

use std::fmt;
use std::net::IpAddr;

use ibcm_datapath::Sender;
use ibcm_mad::{AddressVector, Qpn};

use crate::{Address, Gid, Group, Mtu};

/// Somewhere that a [`Datagram`](crate::Datagram) socket can send to. A datagram carries no port
/// number, so its sender is known by host and queue pair. Two are equal if those are.
#[derive(Clone, Debug)]
pub struct Peer {
    pub(crate) address: AddressVector,
    /// For a reply, the GID that the datagram came to.
    pub(crate) reached: Option<Gid>,
    /// The address at which it was looked up.
    pub(super) service: Option<Address>,
    /// Whether it is in another InfiniBand subnet.
    pub(super) is_routed: bool,
    pub(super) qpn: Qpn,
    pub(super) mtu: Mtu,
    pub(super) private_data: Vec<u8>,
}

impl Peer {
    pub(super) fn new(address: AddressVector, qpn: Qpn, mtu: Mtu) -> Self {
        Self {
            address,
            reached: None,
            service: None,
            is_routed: false,
            qpn,
            mtu,
            private_data: Vec::new(),
        }
    }

    pub(crate) fn of_group(group: Group) -> Self {
        Self::new(group.address, Qpn::MULTICAST, group.mtu)
    }

    pub(crate) fn of_sender(sender: Sender, mtu: Mtu) -> Self {
        let reached = sender.global.map(|route| route.destination);
        // A multicast does not show our own prefix, and stays within the subnet.
        let is_routed = sender.global.is_some_and(|route| {
            !route.destination.to_ip().is_multicast()
                && route.source.0[..8] != route.destination.0[..8]
        });
        Self { reached, is_routed, ..Self::new(sender.way_back(0), sender.qpn, mtu) }
    }

    /// Its queue pair.
    pub fn qpn(&self) -> Qpn {
        self.qpn
    }

    /// Its port's GID, which within an InfiniBand subnet only multicast carries.
    pub fn gid(&self) -> Option<Gid> {
        Some(self.address.global?.gid)
    }

    /// On RoCE, its IP address.
    pub fn ip(&self) -> Option<IpAddr> {
        self.gid().filter(|_| self.address.lid.0 == 0).map(Gid::to_ip)
    }

    /// After [`Datagram::look_up`](crate::Datagram::look_up), the service's 136 bytes, padded with
    /// zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// What tells peers apart. A peer beyond a router has the router's LID, so its GID counts too.
    fn identity(&self) -> (u16, Option<IpAddr>, Qpn) {
        let routed = self.gid().filter(|_| self.is_routed).map(Gid::to_ip);
        (self.address.lid.0, self.ip().or(routed), self.qpn)
    }
}

impl PartialEq for Peer {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Peer {}

impl std::hash::Hash for Peer {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.identity() {
            (_, Some(ip), qpn) => write!(f, "{ip} QP {qpn}"),
            (lid, None, qpn) => write!(f, "LID {lid} QP {qpn}"),
        }
    }
}
