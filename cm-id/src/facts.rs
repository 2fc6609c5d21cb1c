//! What the host finds out for an ID.

use std::net::{IpAddr, SocketAddr};

use ibcm_cm_core::{Link, LocalPort, PortId};
use ibcm_mad::port::GidEntry;
use ibcm_mad::{Gid, Mtu, ServiceId};

/// An address and port that the host has set aside for one ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Binding {
    /// The address, which may be a wildcard.
    pub address: SocketAddr,
    /// The RDMA port that has the address, unless it is a wildcard.
    pub port: Option<PortId>,
}

/// Whether a socket bound to `bound` takes what is sent to `address`. `::` takes IPv4 as well.
pub fn covers(bound: IpAddr, address: IpAddr) -> bool {
    bound == address || (bound.is_unspecified() && (bound.is_ipv6() || address.is_ipv4()))
}

/// The two ends of a connection to come.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resolution {
    /// Our port.
    pub port: LocalPort,
    /// Our address; its port number is not set.
    pub local: SocketAddr,
    /// Our GID.
    pub source: GidEntry,
    /// The peer's GID.
    pub destination: Gid,
    /// The TTL of the route.
    pub hop_limit: u8,
}

/// A question for a path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathQuery {
    /// Its ends.
    pub resolution: Resolution,
    /// What it is for.
    pub service_id: ServiceId,
    /// Our port number.
    pub source_port: u16,
    /// The IP type of service.
    pub type_of_service: u8,
}

/// Where a request has arrived, and the way back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arrival {
    /// The connection's link, were it accepted.
    pub link: Link,
    /// The address and port that were asked for.
    pub local: SocketAddr,
    /// The requester.
    pub peer: SocketAddr,
    /// The largest MTU that our end carries.
    pub largest_mtu: Mtu,
}
