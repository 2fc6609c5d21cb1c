//! The questions that an ID has for the host, and the host's answers.
//!
//! The manager does no I/O, so its owner gets a `Binding`, `Resolution`, `FoundPaths` or `Arrival`
//! from the host and passes it in. They can be serialized, as the host may be the broker.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::{Link, LocalPort, PortId};
use ibcm_mad::port::GidEntry;
use ibcm_mad::sa::PathRecord;
use ibcm_mad::{Gid, Mtu, Pkey, ServiceId};

use crate::id::{Address, IbAddress};

/// An address and service that the host has set aside for one ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Binding {
    /// The address, which may be a wildcard.
    pub address: Address,
    /// The service ID of its port.
    pub service_id: ServiceId,
    /// The RDMA port that has the address, unless it is a wildcard.
    pub port: Option<PortId>,
    /// How the address and port are shared with other IDs.
    pub sharing: Sharing,
}

/// How a bound ID shares its address and port with other IDs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Sharing {
    /// Whether other IDs with this option may bind the same address, as long as none of them
    /// listens.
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

    /// Our address and the peer's, if a listener here takes what has arrived. One on AF_IB takes
    /// IP requests too, but sees only their GIDs.
    pub fn takes(&self, arrival: &Arrival) -> Option<[Address; 2]> {
        let path = &arrival.link.path;
        let ends = match self.address {
            Address::Ip(_) => arrival.ip?.map(Address::Ip),
            Address::Ib(bound) => [
                IbAddress { gid: path.source, pkey: path.pkey, ..bound }.into(),
                IbAddress { pkey: path.pkey, ..IbAddress::new(path.destination, 0) }.into(),
            ],
        };
        let from_this_host =
            path.source == path.destination && self.address.wildcard() == ends[0].wildcard();
        (self.covers(&ends[0]) || self.is_loopback() && from_this_host).then_some(ends)
    }

    /// Whether it is on a loopback address that no RDMA port has, and so stands for this host.
    pub fn is_loopback(&self) -> bool {
        self.port.is_none() && self.address.ip().is_some_and(|ip| ip.is_loopback())
    }
}

/// The two ends of a connection to come.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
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
    #[serde(deserialize_with = "resolver_name")]
    pub resolver: ResolverName,
}

/// An alias that hides the reference from serde, which would otherwise borrow it from the input.
type ResolverName = &'static str;

fn resolver_name<'de, D: serde::Deserializer<'de>>(from: D) -> Result<ResolverName, D::Error> {
    const KNOWN: [&str; 7] = ["route", "given", "local", "hosts", "ipoib", "arp", "nd"];
    let name: String = serde::Deserialize::deserialize(from)?;
    Ok(KNOWN.into_iter().find(|known| *known == name).unwrap_or("broker"))
}

/// A request to the host for the paths between two resolved ports.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct PathQuery {
    /// The two ends of the paths.
    pub resolution: Arc<Resolution>,
    /// The service that the paths are for.
    pub service_id: ServiceId,
    /// Our port number.
    pub source_port: u16,
    /// The IP type of service.
    pub type_of_service: u8,
    /// Whether to find all of them, and not just one.
    pub all: bool,
}

/// The answer to a [`PathQuery`].
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct FoundPaths {
    /// The link along the first path.
    pub link: Link,
    /// All the paths that were found.
    pub records: Arc<[PathRecord]>,
}

/// Where a request has arrived, and the way back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Arrival {
    /// The connection's link, were it accepted.
    pub link: Link,
    /// The link to fail over to, if the request has one.
    pub alternate: Option<Link>,
    /// The address that was asked for, and the requester's, if it has an IP header.
    #[serde(with = "crate::id::scoped::pair")]
    pub ip: Option<[SocketAddr; 2]>,
    /// The largest MTU that our end carries.
    pub largest_mtu: Mtu,
}
