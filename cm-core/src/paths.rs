//! What a connection keeps besides its primary path: a reverse path, an alternate, and its LAPs.
//!
//! Few connections have any of these, so they are boxed in one `ExtraPaths`. `alternate` and
//! `migration` change them.

use ibcm_mad::cm::{AlternatePathStatus, RequestedPath};
use ibcm_mad::{AlternatePath, Path, Timeout};

use crate::Link;
use crate::link::{MAX_ASKED_ACK_TIMEOUT, round_trip};

/// What a REP says of the request's alternate path.
pub(crate) const FAILOVER_ACCEPTED: u8 = 0;
pub(crate) const FAILOVER_REJECTED: u8 = 2;

/// An alternate path, and how long our queue pair awaits an ACK on it.
#[derive(Clone, Copy)]
pub(crate) struct Alternate {
    pub link: Link,
    pub ack_timeout: Timeout,
}

impl Alternate {
    /// An alternate that the peer described, with the ACK timeout that it asked for, within bounds.
    pub fn requested(link: Link, ack_timeout: Timeout) -> Self {
        Self {
            link,
            ack_timeout: ack_timeout.max(round_trip(&link.path)).min(MAX_ASKED_ACK_TIMEOUT),
        }
    }

    pub fn for_queue_pair(&self) -> AlternatePath {
        AlternatePath {
            address: self.link.data,
            port: self.link.port.number,
            pkey_index: self.link.pkey_index,
            ack_timeout: self.ack_timeout,
        }
    }
}

/// What only a connection with more than one path needs.
#[derive(Clone, Default)]
pub(crate) struct ExtraPaths {
    /// The reverse path of the primary link.
    pub reverse: Option<Path>,
    pub alternate: Option<Alternate>,
    /// The primary before the last migration, which the peer may not have noticed.
    pub former: Option<Link>,
    pub laps: Laps,
}

impl ExtraPaths {
    #[inline]
    pub fn if_needed(primary: &Link, alternate: Option<Alternate>) -> Option<Box<Self>> {
        (primary.reverse.is_some() || alternate.is_some())
            .then(|| Box::new(Self { reverse: primary.reverse, alternate, ..Self::default() }))
    }
}

/// The latest LAP of each end.
#[derive(Clone, Default)]
pub(crate) struct Laps {
    /// The link that our LAP proposes, until that is answered.
    pub proposed: Option<Link>,
    /// Our transaction IDs count up, so that the peer can tell a late LAP from a new one.
    pub our_number: Option<u32>,
    pub theirs: Option<PeerLap>,
}

#[derive(Clone, Copy)]
pub(crate) struct PeerLap {
    pub transaction_id: u64,
    pub path: RequestedPath,
    pub progress: LapState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LapState {
    /// The peer's LAP crossed ours, and waits until ours is answered.
    Held,
    /// It awaits the application.
    Reported,
    Answered(AlternatePathStatus),
}

impl Laps {
    pub fn theirs_in(&mut self, progress: LapState) -> Option<&mut PeerLap> {
        self.theirs.as_mut().filter(|theirs| theirs.progress == progress)
    }
}
