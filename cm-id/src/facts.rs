//! What the host finds out for an ID.

use std::net::SocketAddr;
use std::sync::Arc;

use ibcm_cm_core::{Link, LocalPort, PortId};
use ibcm_mad::port::GidEntry;
use ibcm_mad::sa::PathRecord;
use ibcm_mad::{Gid, Mtu, Pkey, ServiceId};

use crate::Address;

/// An address and service that the host has set aside for one ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Binding {
    /// The address, which may be a wildcard.
    pub address: Address,
    /// What its port stands for.
    pub service_id: ServiceId,
    /// The RDMA port that has the address, unless it is a wildcard.
    pub port: Option<PortId>,
    /// What it leaves to others.
    pub sharing: Sharing,
}

/// What a bound ID leaves to others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sharing {
    /// Whether other IDs with this option may bind the same address, as long as none of them listens.
    pub reuse_address: bool,
    /// Whether `::` leaves IPv4 alone.
    pub ipv6_only: bool,
}

impl Binding {
    /// Whether it takes what is sent to `address`'s host.
    pub fn covers(&self, address: &Address) -> bool {
        let is_ipv4 = |address: &Address| address.ip().is_some_and(|ip| ip.is_ipv4());
        self.address.covers(address)
            && !(self.sharing.ipv6_only && is_ipv4(address) && !is_ipv4(&self.address))
    }

    /// Whether it is on a loopback address that no RDMA port has, and so stands for this host.
    pub fn is_loopback(&self) -> bool {
        self.port.is_none() && self.address.ip().is_some_and(|ip| ip.is_loopback())
    }
}

/// The two ends of a connection to come.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resolution {
    /// Our port.
    pub port: LocalPort,
    /// Our address; its port number is not set.
    pub local: Address,
    /// Our GID.
    pub source: GidEntry,
    /// The peer's GID.
    pub destination: Gid,
    /// The partition.
    pub pkey: Pkey,
    /// On RoCE, the TTL of the route.
    pub hop_limit: u8,
    /// What gave the peer's GID, such as `hosts`.
    pub resolver: &'static str,
}

/// A question for paths.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathQuery {
    /// Their ends.
    pub resolution: Resolution,
    /// What they are for.
    pub service_id: ServiceId,
    /// Our port number.
    pub source_port: u16,
    /// The IP type of service.
    pub type_of_service: u8,
    /// Whether to find all of them, and not just one.
    pub all: bool,
}

/// The answer to a [`PathQuery`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FoundPaths {
    /// The link along the first.
    pub link: Link,
    /// All that were found.
    pub records: Arc<[PathRecord]>,
}

/// Where a request has arrived, and the way back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arrival {
    /// The connection's link, were it accepted.
    pub link: Link,
    /// The link to fail over to, if the request has one.
    pub alternate: Option<Link>,
    /// The address that was asked for, and the requester's, if it has an IP header.
    pub ip: Option<[SocketAddr; 2]>,
    /// The largest MTU that our end carries.
    pub largest_mtu: Mtu,
}
