//! One connection: its state, and what the handshake has agreed so far.

use ibcm_mad::cm::{CmMad, Reply, Request, Rtu, Transport};
use ibcm_mad::{
    Access, CommId, Guid, Migration, Psn, QpAttributes, QpState, Qpn, RnrTimer, Timeout,
};

use crate::link::ForwardLink;
use crate::names::PeerName;
use crate::paths::{Alternate, MorePaths};
use crate::recovery::{EarlyResend, Recovery};
use ibcm_sys::Nanos;
use ibcm_sys::Timer;

/// The state of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum State {
    /// Our REQ awaits an answer.
    RequestSent,
    /// A REQ awaits the application.
    RequestReceived,
    /// Our REP awaits RTU.
    ReplySent,
    /// A REP awaits the application.
    ReplyReceived,
    /// Both ends may send.
    Established,
    /// Our DREQ awaits DREP.
    DisconnectSent,
    /// A DREQ awaits the application.
    DisconnectReceived,
    /// Over, but its packets may still be in the network.
    TimeWait,
    /// Over.
    Idle,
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
    /// Our side of what a request offers: what the peer issues, we serve.
    pub fn answering(request: &Request) -> Self {
        Self {
            responder_resources: request.initiator_depth,
            initiator_depth: request.responder_resources,
        }
    }

    /// Our side of what a reply settles.
    pub fn following(reply: &Reply) -> Self {
        Self {
            responder_resources: reply.initiator_depth,
            initiator_depth: reply.responder_resources,
        }
    }
}

/// The other end, known from its REQ or REP.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Peer {
    pub id: CommId,
    pub node_guid: Guid,
    pub qpn: Qpn,
    pub psn: Psn,
    pub rnr_retry_count: u8,
    /// As it asked, whatever we then agreed to serve.
    pub initiator_depth: u8,
    /// From its REP. A REQ gives only an upper bound: its ACK timeout.
    pub ack_delay: Timeout,
}

/// A message that is sent again until it is answered.
#[derive(Clone)]
pub(crate) struct Unanswered {
    pub mad: CmMad,
    pub resends_left: u8,
    pub interval: Nanos,
    pub extended_by_receipt: bool,
    /// When the interval ends.
    pub due: Nanos,
    pub haste: Option<EarlyResend>,
}

impl Unanswered {
    pub fn deadline(&self) -> Nanos {
        let backoff = self.haste.as_ref().and_then(|haste| haste.backoff);
        backoff.map_or(self.due, |(early, _)| early.min(self.due))
    }
}

#[derive(Clone)]
pub(crate) struct Connection {
    pub state: State,
    /// We sent the REQ.
    pub active: bool,
    /// When we did.
    pub asked_at: Nanos,
    pub recovery: Recovery,
    pub transport: Transport,
    pub link: ForwardLink,
    pub more: Option<Box<MorePaths>>,
    /// The peer's REQ had an alternate path that we did not take.
    pub alternate_declined: bool,
    /// Of the exchange under way; answers repeat it.
    pub transaction_id: u64,
    pub psn: Psn,
    pub peer: Option<Peer>,
    pub depths: ReadDepths,
    pub retry_count: u8,
    pub ack_timeout: Timeout,
    pub cm_timeout: Timeout,
    pub max_resends: u8,
    pub qpn: Option<Qpn>,
    pub unanswered: Option<Box<Unanswered>>,
    pub deadline: Option<Timer>,
    pub hold: Hold,
}

/// How the layer above stands to a connection.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Hold {
    Held,
    /// And our DREQ was never answered.
    HeldAfterSilence,
    /// And our DREQ has had its DREP.
    HeldAfterAnswer,
    /// It has let go: no more events, and the connection is forgotten once idle.
    Released,
}

impl Connection {
    pub fn is_released(&self) -> bool {
        self.hold == Hold::Released
    }

    pub fn peer_id(&self) -> CommId {
        self.peer.map_or(CommId(0), |peer| peer.id)
    }

    pub fn is_xrc_target(&self) -> bool {
        self.transport == Transport::ExtendedReliable && !self.active
    }

    pub fn confirmation(&self, id: CommId) -> Rtu {
        Rtu::new(id, self.peer_id())
    }

    #[inline(always)]
    pub fn for_peer_names(&self, mut visit: impl FnMut(PeerName)) {
        let Some(peer) = &self.peer else { return };
        let mut at = |origin| {
            visit(PeerName::id(origin, peer.node_guid, peer.id));
            visit(PeerName::queue_pair(origin, peer.node_guid, peer.qpn));
        };
        at(self.link.origin());
        if let Some(former) = self.more.as_ref().and_then(|more| more.former.as_ref()) {
            at(former.origin());
        }
    }

    /// What moves our queue pair to `state`, if the handshake has come far enough to say.
    pub fn qp_attributes(&self, state: QpState) -> Option<QpAttributes> {
        if matches!(self.state, State::TimeWait | State::Idle) {
            return None;
        }
        let mut attributes = QpAttributes::for_state(state);
        match state {
            QpState::Init => {
                attributes.port = Some(self.link.port.number);
                attributes.pkey_index = Some(self.link.pkey_index);
                let asked = self.peer.map(|peer| peer.initiator_depth);
                attributes.access = Some(match asked.unwrap_or(self.depths.responder_resources) {
                    0 => Access::REMOTE_WRITE,
                    _ => Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC,
                });
            }
            QpState::ReadyToReceive => {
                attributes.peer_qpn = Some(self.peer?.qpn);
                attributes.address = Some(self.link.data);
                attributes.mtu = Some(self.link.path.mtu);
                // The PSN that an end announces is the one that it expects, not the one it sends.
                attributes.receive_psn = Some(self.psn);
                attributes.responder_resources = Some(self.depths.responder_resources);
                attributes.rnr_timer = Some(RnrTimer::default());
                attributes.alternate = self.alternate().map(Alternate::for_queue_pair);
            }
            QpState::ReadyToSend => {
                attributes.send_psn = Some(self.peer?.psn);
                attributes.rnr_retry_count = Some(self.peer?.rnr_retry_count);
                attributes.retry_count = Some(self.retry_count);
                attributes.initiator_depth = Some(self.depths.initiator_depth);
                attributes.ack_timeout = Some(self.ack_timeout);
                attributes.migration = self.alternate().map(|_| Migration::Rearm);
            }
            _ => return None,
        }
        let is_reliable = self.transport != Transport::UnreliableConnected;
        let is_xrc = self.transport == Transport::ExtendedReliable;
        if !is_reliable || is_xrc && self.active {
            (attributes.responder_resources, attributes.rnr_timer) = (None, None);
        }
        if !is_reliable || self.is_xrc_target() {
            (attributes.retry_count, attributes.rnr_retry_count) = (None, None);
            attributes.initiator_depth = None;
        }
        attributes.ack_timeout = attributes.ack_timeout.filter(|_| is_reliable);
        Some(attributes)
    }
}
