//! One MAD as a capture holds it: its bytes, time and addresses, and where it was observed. The
//! reader produces these, and the rest of the crate consumes them.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use ibcm_mad::Lid;
use ibcm_mad::port::Direction;

use crate::Time;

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

/// A frame's number, which is shown as `14`, or as `2:14` in the second of several files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameNumber {
    /// From 1, or 0 if there is only one file.
    pub file: u8,
    /// From 1, as Wireshark counts.
    pub frame: u64,
}

impl fmt::Display for FrameNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.file {
            0 => self.frame.fmt(f),
            file => write!(f, "{file}:{}", self.frame),
        }
    }
}

/// Where a MAD was captured. This tells one packet that was seen at two capture points from a
/// resend.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Observation {
    /// The file's number, as in [`FrameNumber`].
    pub(crate) file: u8,
    /// Identifies the capture point, or is 0 if that is unknown. In a merged file, two points may
    /// have the same value.
    pub(crate) point: u32,
    /// The packet's PSN and IPv4 identification, which change with each resend. ibcm's own
    /// captures have neither, as umad does not show them.
    pub(crate) packet_id: Option<u64>,
    /// In ibcm's own captures, whether the host sent or received it.
    pub(crate) direction: Option<Direction>,
    /// How many other files were recording traffic between its two ends at the time.
    pub(crate) other_files: u8,
}

/// A MAD, and when and where it went.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Captured {
    /// Its frame's number in its file, from 1, as Wireshark counts.
    pub frame: u64,
    /// When it was captured.
    pub time: Time,
    /// Who sent it.
    pub source: Endpoint,
    /// Whom it was sent to.
    pub destination: Endpoint,
    /// Where it was captured. With the default, the same bytes again are a resend.
    pub observation: Observation,
    /// The MAD itself.
    pub bytes: [u8; 256],
}

impl Captured {
    pub(crate) fn number(&self) -> FrameNumber {
        FrameNumber { file: self.observation.file, frame: self.frame }
    }

    /// Whether `other`, which holds the same message, is this very packet and not a resend.
    pub(crate) fn is_same_packet(&self, other: &Self, is_at_new_point: bool) -> bool {
        /// For senders that do not number their packets, a copy within this time is the same
        /// packet.
        const LATEST_COPY: Duration = Duration::from_secs(1);
        match self.observation.packet_id.zip(other.observation.packet_id) {
            Some((0, 0)) => is_at_new_point || other.time.since(self.time) < LATEST_COPY,
            Some((ours, theirs)) => ours == theirs,
            // ibcm's own captures have no packet IDs, but no two of their records share a time.
            None => {
                is_at_new_point
                    || self.observation.direction.is_some()
                        && (self.time, self.observation.point)
                            == (other.time, other.observation.point)
            }
        }
    }
}
