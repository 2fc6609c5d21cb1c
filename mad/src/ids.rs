//! The names and numbers that identify ports, queue pairs and connections. Each has a type of its
//! own, so that one cannot be passed for another.

use std::fmt;
use std::net::{AddrParseError, IpAddr, Ipv6Addr};
use std::str::FromStr;

macro_rules! number {
    ($(#[$meta:meta])* $name:ident($raw:ty), $format:literal) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize)]
        pub struct $name(pub $raw);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, $format, self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    };
}

number!(/** The globally unique identifier of a node or port. */ Guid(u64), "{:#018x}");
number!(/** A port's address within an InfiniBand subnet. */ Lid(u16), "{}");
number!(/** A partition key. Bit 15 marks full membership. */ Pkey(u16), "{:#06x}");
number!(/** A 24-bit queue pair number. */ Qpn(u32), "{:#08x}");
number!(/** A 24-bit packet sequence number. */ Psn(u32), "{:#08x}");
number!(/** One end's name for a connection. */ CommId(u32), "{:#010x}");
number!(/** What a request asks for: for rdma_cm, a port space and a port. */ ServiceId(u64), "{:#018x}");

impl Lid {
    /// Stands for "any port"; a REQ carries it where the path leaves the subnet.
    pub const PERMISSIVE: Self = Self(0xffff);
}

impl Pkey {
    /// Full membership of the default partition, the only key on RoCE.
    pub const DEFAULT: Self = Self(0xffff);

    /// Whether both keys name one partition, whatever their membership.
    pub fn same_partition(self, other: Self) -> bool {
        (self.0 ^ other.0) & 0x7fff == 0
    }

    /// Whether it names a partition, as the empty entries of a table do not.
    pub fn is_valid(self) -> bool {
        self.0 & 0x7fff != 0
    }

    /// The key of a full member of its partition.
    #[must_use]
    pub fn as_full(self) -> Self {
        Self(self.0 | 0x8000)
    }

    /// Whether this is a full member's key.
    pub fn is_full(self) -> bool {
        self.0 & 0x8000 != 0
    }
}

impl Qpn {
    /// QP1, which carries every MAD of ours.
    pub const GENERAL_SERVICES: Self = Self(1);
    /// Where a datagram for a multicast group is sent.
    pub const MULTICAST: Self = Self(0x00ff_ffff);
}

impl Psn {
    /// The bits that a PSN has.
    pub const MASK: u32 = 0x00ff_ffff;
}

/// A port's global address. On RoCE it is an IP address, IPv4 as `::ffff:a.b.c.d`.
#[derive(
    Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// The IP address that this GID stands for on RoCE.
    pub fn to_ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }

    /// Whether it is all zeros, as an empty table entry is.
    pub fn is_zero(self) -> bool {
        self == Self::default()
    }
}

impl From<IpAddr> for Gid {
    fn from(ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(ip) => Self(ip.to_ipv6_mapped().octets()),
            IpAddr::V6(ip) => Self(ip.octets()),
        }
    }
}

impl FromStr for Gid {
    type Err = AddrParseError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(|ip: Ipv6Addr| Self(ip.octets()))
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&Ipv6Addr::from(self.0), f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Text that names no partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a P_Key is 16 bits in hex, such as 0x8001, and not all of its low 15 are zero")]
pub struct PkeyError;

impl FromStr for Pkey {
    type Err = PkeyError;

    /// Always hex, as the subnet's tools print it.
    fn from_str(text: &str) -> Result<Self, PkeyError> {
        let text = text.trim().to_ascii_lowercase();
        let pkey = u16::from_str_radix(text.strip_prefix("0x").unwrap_or(&text), 16).map(Self);
        pkey.ok().filter(|pkey| pkey.is_valid()).ok_or(PkeyError)
    }
}
