//! How rdma_cm puts IP addresses and ports into a REQ or SIDR_REQ.
//!
//! The destination port is in the service ID (Linux: `rdma_get_service_id`). The rest is a header
//! at the start of the private data (Linux: `cma_format_hdr`, `cma_save_ip_info`).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use zerocopy::FromBytes;
use zerocopy::big_endian::U16;

use crate::ServiceId;

wire_enum! {
    /// A set of 65,536 ports, each of which is a service ID.
    PortSpace(u16) {
        IpOverIb = 0x0002 => "ipoib",
        Tcp = 0x0106 => "tcp",
        Udp = 0x0111 => "udp",
        InfiniBand = 0x013f => "ib",
    }
}

impl ServiceId {
    /// The service ID of a port.
    pub fn of_port(space: PortSpace, port: u16) -> Self {
        Self(u64::from(u16::from(space)) << 16 | u64::from(port))
    }

    /// The port that it stands for, if it lies in a port space.
    pub fn port(self) -> u16 {
        self.0 as u16
    }
}

/// The start of the private data in a REQ or SIDR_REQ. The destination port is in the service ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpHeader {
    /// The requester.
    pub source: SocketAddr,
    /// The address that it asked for, of the same family.
    pub destination: IpAddr,
}

/// Why private data does not start with an [`IpHeader`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum IpHeaderError {
    /// It is too short, or names neither IPv4 nor IPv6.
    #[error("no IP header")]
    Absent,
    /// Its version is not 0.
    #[error("unknown IP header version {0}")]
    Version(u8),
}

layout! {
    struct IpHeaderLayout {
        version: u8,
        ip_version: u8,
        source_port: U16,
        source: [u8; 16],
        destination: [u8; 16],
    }
}

impl IpHeader {
    /// Its length in bytes.
    pub const SIZE: usize = size_of::<IpHeaderLayout>();

    /// Splits private data into the header and the user's bytes.
    pub fn parse(private_data: &[u8]) -> Result<(Self, &[u8]), IpHeaderError> {
        let (wire, rest) =
            IpHeaderLayout::ref_from_prefix(private_data).map_err(|_| IpHeaderError::Absent)?;
        if wire.version != 0 {
            return Err(IpHeaderError::Version(wire.version));
        }
        let read: fn([u8; 16]) -> IpAddr = match wire.ip_version >> 4 {
            4 => |[.., a, b, c, d]| Ipv4Addr::new(a, b, c, d).into(),
            6 => |bytes| Ipv6Addr::from(bytes).into(),
            _ => return Err(IpHeaderError::Absent),
        };
        let source = SocketAddr::new(read(wire.source), wire.source_port.get());
        Ok((Self { source, destination: read(wire.destination) }, rest))
    }

    /// The bytes to send.
    pub fn encode(&self) -> [u8; Self::SIZE] {
        // Unlike in a GID, zeros alone precede an IPv4 address.
        let field = |ip| match ip {
            IpAddr::V4(ip) => ip.to_ipv6_compatible().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        zerocopy::transmute!(IpHeaderLayout {
            version: 0,
            ip_version: if self.destination.is_ipv4() { 4 << 4 } else { 6 << 4 },
            source_port: self.source.port().into(),
            source: field(self.source.ip()),
            destination: field(self.destination),
        })
    }
}
