//! One connection: its state, and what the handshake has agreed so far.
//!
//! `calls` and `receive` fill it in. From it come the resend interval, the length of time-wait, and
//! the attributes that move the queue pair to INIT, RTR and RTS (`qp_attributes`). The caller
//! applies those; this crate never touches a queue pair.

use ibcm_mad::cm::{Rtu, Transport};
use ibcm_mad::{
    Access, CommId, Guid, Migration, Psn, QpAttributes, QpState, Qpn, RnrTimer, Timeout,
};
use ibcm_sys::{MILLISECOND, Nanos, Timer};

use crate::link::{ForwardLink, ack_timeout, round_trip};
use crate::paths::{Alternate, ExtraPaths};
use crate::peer_key::PeerKey;
use crate::unanswered::Unanswered;
use crate::{Link, ReadDepths, ResendPolicy, State, Via};

/// Clamps an interval to between 1 ms and about 69 s. The peer chooses our intervals, and must be
/// able neither to make us flood it nor to make us hold its state for hours.
pub(crate) fn bounded(interval: Nanos) -> Nanos {
    interval.clamp(MILLISECOND, Timeout::from_exponent(24).nanos())
}

/// The other end, known from its REQ or REP.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Peer {
    pub id: CommId,
    pub node_guid: Guid,
    pub qpn: Qpn,
    pub psn: Psn,
    pub rnr_retry_count: u8,
    /// What the peer asked for, whatever we then agreed to serve.
    pub initiator_depth: u8,
    /// How long the peer's device may take to send an ACK. A REP states that; a REQ gives only an
    /// upper bound, its ACK timeout.
    pub ack_delay: Timeout,
}

#[derive(Clone)]
pub(crate) struct Connection {
    pub state: State,
    /// We sent the REQ.
    pub active: bool,
    /// The class version of the REQ, which every later message repeats.
    pub class_version: u8,
    /// When we sent the REQ.
    pub req_sent_at: Nanos,
    pub resend_policy: ResendPolicy,
    pub transport: Transport,
    pub link: ForwardLink,
    pub extra_paths: Option<Box<ExtraPaths>>,
    /// The peer's REQ had an alternate path that we did not take.
    pub alternate_declined: bool,
    /// The transaction ID of the exchange under way. Answers repeat it.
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
    pub ownership: Ownership,
    /// The slot of the `id::Manager`'s ID that owns the connection.
    pub owner: u32,
}

/// Whether the layer above still has a connection, and if so how its own disconnect ended.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ownership {
    Owned,
    /// Our DREQ was never answered.
    DreqTimedOut,
    /// Our DREQ has had its DREP.
    DrepReceived,
    /// The connection raises no more events, and is freed once it is idle.
    Released,
}

impl Connection {
    pub fn is_released(&self) -> bool {
        self.ownership == Ownership::Released
    }

    pub fn peer_id(&self) -> CommId {
        self.peer.map_or(CommId(0), |peer| peer.id)
    }

    pub fn is_xrc_target(&self) -> bool {
        self.transport == Transport::ExtendedReliable && !self.active
    }

    /// The body of our RTU, and of our DREP.
    pub fn rtu(&self, id: CommId) -> Rtu {
        Rtu::new(id, self.peer_id())
    }

    /// Visits each key under which `Endpoint::by_peer_key` lists this connection.
    #[inline(always)]
    pub fn for_each_peer_key(&self, mut visit: impl FnMut(PeerKey)) {
        let Some(peer) = &self.peer else { return };
        let mut at = |origin| {
            visit(PeerKey::comm_id(origin, peer.node_guid, peer.id));
            visit(PeerKey::qpn(origin, peer.node_guid, peer.qpn, self.class_version));
        };
        at(self.link.origin());
        if let Some(former) =
            self.extra_paths.as_ref().and_then(|extra_paths| extra_paths.former.as_ref())
        {
            at(former.origin());
        }
    }

    pub fn primary(&self) -> Link {
        self.link
            .with_reverse(self.extra_paths.as_ref().and_then(|extra_paths| extra_paths.reverse))
    }

    pub fn alternate(&self) -> Option<&Alternate> {
        self.extra_paths.as_ref()?.alternate.as_ref()
    }

    pub fn extra_paths(&mut self) -> &mut ExtraPaths {
        self.extra_paths.get_or_insert_default()
    }

    /// Pairs an alternate path that we have chosen with its ACK timeout.
    pub fn with_ack_timeout(&self, link: Link) -> Alternate {
        let delay = self.peer.map(|peer| peer.ack_delay).unwrap_or_default();
        if self.active {
            Alternate { link, ack_timeout: ack_timeout(delay, &link.path) }
        } else {
            Alternate::requested(link, delay)
        }
    }

    /// Whether a MAD that came this way is from our peer.
    #[inline]
    pub fn is_from_peer(&self, via: &Via) -> bool {
        via.comes_from(self.link.origin()) || self.is_from_peer_on_other_path(via)
    }

    #[cold]
    fn is_from_peer_on_other_path(&self, via: &Via) -> bool {
        self.primary().is_from_peer(via)
            || self.extra_paths.as_ref().is_some_and(|extra_paths| {
                [
                    extra_paths.alternate.map(|it| it.link),
                    extra_paths.former,
                    extra_paths.laps.proposed,
                ]
                .iter()
                .flatten()
                .any(|link| link.is_from_peer(via))
            })
    }

    pub fn usable_alternate(&self) -> Option<Alternate> {
        let over = matches!(self.state, State::TimeWait | State::Idle);
        self.alternate().copied().filter(|_| self.peer.is_some() && !over)
    }

    /// How long to wait before a resend. The active side adds a round trip to the CM timeout
    /// (Linux: `ib_send_cm_req`), and the passive side does not (`cm_req_handler`).
    ///
    /// Unlike Linux, we cap the round trip at an eighth of the timeout. A subnet manager may name
    /// packet lifetimes of over a second, which would leave a connect few tries.
    pub fn resend_interval(&self) -> Nanos {
        let timeout = self.cm_timeout.nanos();
        let travel = round_trip(&self.link.path).nanos().min(timeout / 8);
        bounded(if self.active { timeout + travel } else { timeout })
    }

    /// Time-wait lasts for one ACK timeout (Linux: `cm_enter_timewait`).
    pub fn time_wait(&self) -> Nanos {
        bounded(self.ack_timeout.nanos())
    }

    /// The attributes that move our queue pair to `state`, if the handshake has come far enough.
    /// Linux's counterparts are `cm_init_qp_init_attr`, `cm_init_qp_rtr_attr` and
    /// `cm_init_qp_rts_attr`.
    #[inline(always)]
    pub fn qp_attributes(&self, state: QpState) -> Option<QpAttributes> {
        if matches!(self.state, State::TimeWait | State::Idle) {
            return None;
        }
        let mut attributes = QpAttributes::for_state(state);
        match state {
            QpState::Init => {
                attributes.port = Some(self.link.port.number);
                attributes.pkey_index = Some(self.link.pkey_index);
                // The peer may always write. It may read and use atomics only if it has asked for a
                // read depth.
                let peer_depth = self.peer.map(|peer| peer.initiator_depth);
                attributes.access =
                    Some(match peer_depth.unwrap_or(self.depths.responder_resources) {
                        0 => Access::REMOTE_WRITE,
                        _ => Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC,
                    });
            }
            QpState::ReadyToReceive => {
                attributes.peer_qpn = Some(self.peer?.qpn);
                attributes.address = Some(self.link.data);
                attributes.mtu = Some(self.link.path.mtu);
                // An end announces the PSN that it expects, not the one that it sends (Linux sets
                // `rq_psn` in `ib_send_cm_req` and `ib_send_cm_rep`).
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
        // UC has no ACKs and no reads. An XRC initiator is no responder, and an XRC target is no
        // requester. Each must go without the attributes that it lacks.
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
