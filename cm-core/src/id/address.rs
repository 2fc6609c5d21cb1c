//! The addresses of an ID: IP, or InfiniBand's own (AF_IB).
//!
//! An address gives the service ID of a REQ (Linux: `rdma_get_service_id`), and decides which
//! requests a listener takes.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ibcm_mad::cm::PortSpace;
use ibcm_mad::{Gid, Pkey, ServiceId};

/// One end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Address {
    /// An IP address and a port in the ID's port space.
    Ip(#[serde(with = "crate::id::scoped")] SocketAddr),
    /// AF_IB, which needs no IP at all.
    Ib(IbAddress),
}

/// An AF_IB address. It prints as `[gid:GID]:PORT`, or in full as `[gid:GID%PKEY]:0xSERVICE`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct IbAddress {
    /// The port's GID, or zero for any.
    pub gid: Gid,
    /// The partition. A listener takes requests in all of its port's.
    pub pkey: Pkey,
    /// What is offered or asked for.
    pub service: Service,
}

/// The service of an AF_IB address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Service {
    /// A port in the ID's port space.
    Port(u16),
    /// Any service ID.
    Id(ServiceId),
}

impl IbAddress {
    /// A port of a GID, in the default partition.
    pub fn new(gid: Gid, port: u16) -> Self {
        Self { gid, pkey: Pkey::DEFAULT, service: Service::Port(port) }
    }
}

impl Address {
    /// Its IP address, unless it is AF_IB.
    pub fn ip(&self) -> Option<IpAddr> {
        match self {
            Self::Ip(address) => Some(address.ip()),
            Self::Ib(_) => None,
        }
    }

    /// Its port, or the low 16 bits of its service ID.
    pub fn port(&self) -> u16 {
        self.service_id(PortSpace::Tcp).port()
    }

    /// The service ID that it stands for in a port space.
    pub fn service_id(&self, space: PortSpace) -> ServiceId {
        match *self {
            Self::Ip(address) => ServiceId::of_port(space, address.port()),
            Self::Ib(IbAddress { service: Service::Port(port), .. }) => {
                ServiceId::of_port(space, port)
            }
            Self::Ib(IbAddress { service: Service::Id(id), .. }) => id,
        }
    }

    /// Whether its port is 0, which asks the host to pick one.
    pub fn wants_port(&self) -> bool {
        self.port() == 0 && !matches!(self, Self::Ib(IbAddress { service: Service::Id(_), .. }))
    }

    /// The same host, with another port.
    #[must_use]
    pub fn with_port(mut self, port: u16) -> Self {
        match &mut self {
            Self::Ip(address) => address.set_port(port),
            Self::Ib(address) => address.service = Service::Port(port),
        }
        self
    }

    /// Whether it stands for any address of its family.
    pub fn is_wildcard(&self) -> bool {
        match self {
            Self::Ip(address) => address.ip().is_unspecified(),
            Self::Ib(address) => address.gid.is_zero(),
        }
    }

    /// The wildcard of its family, with port 0.
    #[must_use]
    pub fn wildcard(&self) -> Self {
        match *self {
            Self::Ip(SocketAddr::V4(_)) => Self::Ip((Ipv4Addr::UNSPECIFIED, 0).into()),
            Self::Ip(SocketAddr::V6(_)) => Self::Ip((Ipv6Addr::UNSPECIFIED, 0).into()),
            Self::Ib(_) => IbAddress::new(Gid::default(), 0).into(),
        }
    }

    /// Whether an ID that is bound to it takes what is sent to `other`'s host. `::` takes IPv4 too.
    /// Linux's `cma_match_private_data` has the same rule for `::`.
    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Ip(bound), Self::Ip(other)) => {
                bound.ip() == other.ip()
                    || self.is_wildcard() && (bound.is_ipv6() || other.is_ipv4())
            }
            (Self::Ib(bound), Self::Ib(other)) => bound.gid == other.gid || self.is_wildcard(),
            _ => false,
        }
    }
}

impl From<SocketAddr> for Address {
    /// `::ffff:a.b.c.d` and `a.b.c.d` are one GID, so they become one address.
    fn from(mut address: SocketAddr) -> Self {
        address.set_ip(address.ip().to_canonical());
        Self::Ip(address)
    }
}

impl From<(IpAddr, u16)> for Address {
    fn from(parts: (IpAddr, u16)) -> Self {
        SocketAddr::from(parts).into()
    }
}

impl From<IpAddr> for Address {
    /// With port 0, as for a multicast group.
    fn from(ip: IpAddr) -> Self {
        (ip, 0).into()
    }
}

impl From<Ipv4Addr> for Address {
    /// With port 0, as for a multicast group.
    fn from(ip: Ipv4Addr) -> Self {
        IpAddr::V4(ip).into()
    }
}

impl From<Gid> for Address {
    /// With port 0, as for a multicast group.
    fn from(gid: Gid) -> Self {
        IbAddress::new(gid, 0).into()
    }
}

impl From<IbAddress> for Address {
    fn from(address: IbAddress) -> Self {
        Self::Ib(address)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let IbAddress { gid, pkey, service } = match self {
            Self::Ip(address) => return address.fmt(f),
            Self::Ib(address) => address,
        };
        write!(f, "[gid:{gid}")?;
        if *pkey != Pkey::DEFAULT {
            write!(f, "%{pkey}")?;
        }
        match service {
            Service::Port(port) => write!(f, "]:{port}"),
            Service::Id(id) => write!(f, "]:{id}"),
        }
    }
}
