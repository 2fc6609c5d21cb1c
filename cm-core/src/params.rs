//! What the application chooses for a connection. `calls` copies these values into the REQ or REP.

use ibcm_mad::cm::{Ece, Reply, Request, Transport};
use ibcm_mad::{Psn, Qpn, ServiceId, Timeout};

use crate::Link;

/// What the active side puts into its request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReqParams {
    /// What is asked for.
    pub service_id: ServiceId,
    /// The kind of connection. For XRC we are the initiator.
    pub transport: Transport,
    /// Our vendor options.
    pub ece: Ece,
    /// Our queue pair.
    pub qpn: Qpn,
    /// The PSN that our queue pair expects first, or `None` for a random one.
    pub psn: Option<Psn>,
    /// The read depths that we offer.
    pub depths: ReadDepths,
    /// Resends after a missing ACK, for both queue pairs.
    pub retry_count: u8,
    /// How often the peer resends when we have no receive posted.
    pub rnr_retry_count: u8,
    /// Whether our device sends receive credits.
    pub flow_control: bool,
    /// Whether our queue pair uses a shared receive queue.
    pub srq: bool,
    /// How long either end waits before it resends a CM message.
    pub cm_timeout: Timeout,
    /// How often either end may resend one.
    pub max_cm_retries: u8,
    /// A path to fall back on. The connection keeps it unless the reply declines it.
    pub alternate: Option<Link>,
    /// The REQ's private data, any IP header included.
    pub private_data: [u8; 92],
}

/// What the passive side puts into its reply, besides its [read
/// depths](crate::Endpoint::set_depths).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RepParams {
    /// Our vendor options.
    pub ece: Ece,
    /// Our queue pair, which is in RTS already.
    pub qpn: Qpn,
    /// How often the peer resends when we have no receive posted.
    pub rnr_retry_count: u8,
    /// Whether our device sends receive credits.
    pub flow_control: bool,
    /// Whether our queue pair uses a shared receive queue.
    pub srq: bool,
    /// The REP's private data.
    pub private_data: [u8; 196],
}

/// How many RDMA reads and atomics may be outstanding, seen from one end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReadDepths {
    /// Those that this end serves.
    pub responder_resources: u8,
    /// Those that this end issues.
    pub initiator_depth: u8,
}

impl ReadDepths {
    /// Our side of what a request offers: what the peer issues, we serve. Linux's `cm_req_handler`
    /// swaps the two fields in the same way.
    pub fn from_req(request: &Request) -> Self {
        Self {
            responder_resources: request.initiator_depth,
            initiator_depth: request.responder_resources,
        }
    }

    /// Our side of what a reply settles: what the peer issues, we serve (Linux: `cm_rep_handler`).
    pub fn from_rep(reply: &Reply) -> Self {
        Self {
            responder_resources: reply.initiator_depth,
            initiator_depth: reply.responder_resources,
        }
    }
}

/// How a connection makes up for lost messages. Its peer cannot tell from the REQ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ResendPolicy {
    /// It resends at the interval that the REQ announces, as Linux does.
    Announced,
    /// It also resends a REQ, REP or DREQ as soon as that looks lost, and then at doubling
    /// intervals.
    Early,
}
