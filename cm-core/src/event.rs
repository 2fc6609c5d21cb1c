//! What an `Endpoint` tells its owner: an `Event` for a change in a connection, and an `Incoming`
//! for a new request. `id::handshake` turns them into the events of rdma_cm.

use std::time::Instant;

use ibcm_mad::cm::{AlternatePathStatus, Reject, Reply, Request};
use ibcm_mad::{CommId, Guid, Path};

use crate::{Origin, Via};

/// A change in one connection.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A REP has come. Move the queue pair to RTS, then call
    /// [`send_rtu`](crate::Endpoint::send_rtu).
    Replied(Reply),
    /// The RTU for our REP has come, or data in its place.
    Established,
    /// The peer refused, or gave up.
    Rejected(Box<Reject>),
    /// Our request or reply was never answered.
    TimedOut,
    /// Our [second request](crate::Endpoint::shorten_wait) has had neither an answer nor an MRA.
    Ignored,
    /// The peer has ended the connection, and awaits our disconnect.
    DisconnectRequested,
    /// The DREP for our DREQ has come, or the DREQ has timed out.
    Disconnected,
    /// No packet of the connection is left in the network; its queue pair may be used again.
    TimeWaitOver,
    /// The peer proposes this alternate, seen from us, and awaits
    /// [`answer_alternate`](crate::Endpoint::answer_alternate).
    AlternateProposed(Path),
    /// The peer has accepted our alternate. Apply
    /// [`alternate_attributes`](crate::Endpoint::alternate_attributes).
    AlternateLoaded,
    /// The peer has refused our alternate path. `None` means that no APR came; Linux never sends
    /// one. The connection stays established, with the paths that it had.
    AlternateRefused(Option<AlternatePathStatus>),
}

/// A new request, for which nothing is held yet. Pass it to [`admit`](crate::Endpoint::admit),
/// [`refuse`](crate::Endpoint::refuse) or [`ignore`](crate::Endpoint::ignore) before any other
/// call.
#[derive(Debug)]
#[must_use]
pub struct Incoming {
    pub(crate) at: Instant,
    pub(crate) via: Via,
    pub(crate) class_version: u8,
    pub(crate) transaction_id: u64,
    pub(crate) request: Request,
}

impl Incoming {
    /// The port on which the request arrived, and its sender.
    pub fn via(&self) -> &Via {
        &self.via
    }

    /// The request.
    pub fn request(&self) -> &Request {
        &self.request
    }

    pub(crate) fn comm_ids(&self) -> CommIds {
        let theirs = (self.via.origin(), self.request.node_guid, self.request.sender);
        CommIds { ours: None, theirs: Some(theirs) }
    }
}

/// A connection or request, by those of its two comm IDs that are known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct CommIds {
    /// Our comm ID. A request that was never admitted has none.
    pub ours: Option<CommId>,
    /// Where the peer is, its node's GUID and its comm ID.
    pub theirs: Option<(Origin, Guid, CommId)>,
}
