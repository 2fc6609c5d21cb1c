//! The events of an ID, which correspond to those of `rdma_get_cm_event`, and the connection
//! parameters that they carry. `channels` queues them.

use std::fmt;

use crate::ReadDepths;
use ibcm_mad::cm::{AlternatePathStatus, Ece, Reject, RejectReason, Reply, Request, SidrStatus};
use ibcm_mad::{Path, Psn, Qpn};

use ibcm_mcast::Group;

use crate::id::{Address, IdKey};

/// What one end brings to a handshake.
///
/// In an event these are the peer's params, with the two read depths turned to our point of view:
/// they are what our own params would have to say to agree.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConnParams {
    /// That end's queue pair.
    pub qpn: Qpn,
    /// In an event, the PSN from which we send.
    pub psn: Psn,
    /// How many RDMA reads and atomics we serve at once.
    pub responder_resources: u8,
    /// How many RDMA reads and atomics we have outstanding.
    pub initiator_depth: u8,
    /// Resends after a missing ACK, for both ends. Only a request has it.
    pub retry_count: u8,
    /// How often the other end resends when that end has no receive posted; 7 means no limit.
    pub rnr_retry_count: u8,
    /// Whether that end's device sends receive credits.
    pub flow_control: bool,
    /// Whether that end uses a shared receive queue.
    pub srq: bool,
    /// That end's vendor options (ECE). An acceptance carries them only if it has the request's
    /// vendor.
    pub ece: Ece,
    /// For datagrams, the Q_Key that they must carry.
    pub qkey: u32,
    /// The application's bytes. No length travels, so they arrive padded with zeros.
    pub private_data: Vec<u8>,
}

impl ConnParams {
    /// The peer's parameters in a REQ. `skipped` is the length of the IP header in its private
    /// data.
    pub(crate) fn of_request(request: &Request, skipped: usize) -> Self {
        let ReadDepths { responder_resources, initiator_depth } = ReadDepths::from_req(request);
        Self {
            qpn: request.qpn,
            psn: request.starting_psn,
            responder_resources,
            initiator_depth,
            retry_count: request.retry_count,
            rnr_retry_count: request.rnr_retry_count,
            flow_control: request.flow_control,
            srq: request.srq,
            ece: request.ece,
            qkey: 0,
            private_data: request.private_data[skipped..].to_vec(),
        }
    }

    pub(crate) fn of_reply(reply: &Reply) -> Self {
        let ReadDepths { responder_resources, initiator_depth } = ReadDepths::from_rep(reply);
        Self {
            qpn: reply.qpn,
            psn: reply.starting_psn,
            responder_resources,
            initiator_depth,
            retry_count: 0,
            rnr_retry_count: reply.rnr_retry_count,
            flow_control: reply.flow_control,
            srq: reply.srq,
            ece: reply.ece,
            qkey: 0,
            private_data: reply.private_data.to_vec(),
        }
    }

    pub(crate) fn depths(&self) -> ReadDepths {
        ReadDepths {
            responder_resources: self.responder_resources,
            initiator_depth: self.initiator_depth,
        }
    }
}

/// A peer's REJ.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rejection {
    /// Why. An application's own refusal is [`RejectReason::Consumer`].
    pub reason: RejectReason,
    /// The application's 148 bytes, padded with zeros.
    pub private_data: Vec<u8>,
}

impl From<&Reject> for Rejection {
    fn from(reject: &Reject) -> Self {
        Self { reason: reject.reason, private_data: reject.private_data.to_vec() }
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cause = match self.reason {
            RejectReason::InvalidServiceId => "nothing listens on that port",
            RejectReason::Consumer => "the peer refused the connection",
            RejectReason::Timeout => "the peer gave up waiting",
            RejectReason::StaleConnection => {
                "the peer held an old connection to this queue pair, and is closing it"
            }
            RejectReason::InvalidMtu => "the peer takes no MTU that we can offer",
            RejectReason::InvalidGid => "the peer has no way back to our address",
            _ => "the peer's CM refused the connection",
        };
        write!(f, "{cause} (REJ {}, {})", u16::from(self.reason), self.reason)
    }
}

/// Something that happened to an ID. `F` is the host's kind of failure.
#[derive(Debug, PartialEq, Eq)]
pub enum Event<F> {
    /// The peer's address leads to a port and a GID.
    AddressResolved,
    /// The peer's address could not be resolved, or our own address or device has changed since.
    AddressFailed(F),
    /// A path to the peer was found.
    RouteResolved,
    /// No path to the peer was found.
    RouteFailed(F),
    /// A request has come, and this is the first event of its new ID.
    ConnectRequest {
        /// The ID that listened.
        listener: IdKey,
        /// The requester's parameters.
        params: ConnParams,
    },
    /// Our request was accepted. Move the queue pair to RTS, then establish.
    ConnectResponse(ConnParams),
    /// Our acceptance was confirmed.
    Established,
    /// The peer refused or gave up.
    Rejected(Rejection),
    /// The peer never answered.
    Unreachable,
    /// The connection is over, whichever end asked.
    Disconnected,
    /// The peer proposes this alternate path, from us to it. Answer it.
    AlternateProposed(Path),
    /// The peer has taken our alternate path.
    AlternateLoaded,
    /// The peer has refused our alternate path for this reason, or never answered. The connection
    /// goes on.
    AlternateRefused(Option<AlternatePathStatus>),
    /// Our lookup has found this queue pair, Q_Key and private data.
    ServiceFound(ConnParams),
    /// Our lookup was refused, with this status and private data.
    ServiceRefused(SidrStatus, Vec<u8>),
    /// The ID is a member of the group at this address. It comes again if the group moves.
    Joined(Address, Group),
    /// The ID could not join the group at this address, or is no longer a member.
    JoinFailed(Address, F),
    /// Time-wait is over, so the ID's queue pair may be used again.
    TimeWaitExit,
    /// The ID's owner has put this in among its events: a kind, a status and an argument.
    Posted(u32, i32, u64),
}
