//! One MAD as a capture holds it.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use ibcm_mad::Lid;

/// A port, as a frame names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Endpoint {
    /// An IP address on RoCE v2, and a GID on RoCE v1.
    Ip(IpAddr),
    /// A port on InfiniBand.
    Lid(Lid),
    /// A hex dump has no addresses.
    Unknown,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(ip) => ip.fmt(f),
            Self::Lid(lid) => write!(f, "LID {}", lid.0),
            Self::Unknown => f.write_str("?"),
        }
    }
}

/// A MAD, and when and where it went.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Captured {
    /// Its frame's number, from 1, as Wireshark counts.
    pub frame: u64,
    /// Since the capture's first frame.
    pub time: Duration,
    /// Who sent it.
    pub source: Endpoint,
    /// Where to.
    pub destination: Endpoint,
    /// The MAD itself.
    pub bytes: [u8; 256],
}
