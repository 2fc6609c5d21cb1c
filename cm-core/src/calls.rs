//! What the application asks of a connection: connect, accept, reject, disconnect and release.
//!
//! Each call checks the state, builds its message and queues it. `id::Manager` makes these calls,
//! `timers` resends the messages, and `receive` handles the answers.

use std::time::{Duration, Instant};

use ibcm_mad::cm::{
    AdditionalInfo, Answered, BESIDE_KERNEL_VERSION, CLASS_VERSION, CmMad, DisconnectRequest,
    Message, Reject, RejectReason, Reply, Request, Transport,
};
use ibcm_mad::{CommId, Psn, Qpn};

use crate::connection::{Connection, Ownership, Peer};
use crate::link::{MAX_ASKED_ACK_TIMEOUT, round_trip};
use crate::paths::{Alternate, ExtraPaths, FAILOVER_ACCEPTED, FAILOVER_REJECTED};
use crate::{
    Dropped, Endpoint, Event, Incoming, Link, ReadDepths, RepParams, ReqParams, ResendPolicy,
    State, WrongState,
};

/// The retry counts of a queue pair have 3 bits on the wire.
const MAX_RETRIES: u8 = 7;
/// The REQ's count of CM retries has 4 bits.
const MAX_CM_RETRIES: u8 = 15;
impl Endpoint {
    /// Sends REQ, with the smallest MTU of all the paths given.
    pub fn connect(&mut self, now: Instant, mut link: Link, req: &ReqParams) -> CommId {
        self.connect_with(now, &mut link, req, ResendPolicy::Announced, CLASS_VERSION)
    }

    /// Sends REQ, as [`connect`](Self::connect) does, for a connection with this policy and class
    /// version. The link is left with the MTU that was offered.
    pub fn connect_with(
        &mut self,
        now: Instant,
        link: &mut Link,
        req: &ReqParams,
        resend_policy: ResendPolicy,
        class_version: u8,
    ) -> CommId {
        link.path.mtu = link.smallest_mtu();
        if let Some(alternate) = &req.alternate {
            link.path.mtu = link.path.mtu.min(alternate.smallest_mtu());
        }
        let alternate = req.alternate.as_ref();
        let offered = |&link: &Link| Alternate { link, ack_timeout: round_trip(&link.path) };
        let psn = req.psn.unwrap_or_else(|| self.choices.psn());
        let retry_count = req.retry_count.min(MAX_RETRIES);
        let max_cm_retries = req.max_cm_retries.min(MAX_CM_RETRIES);
        let transaction_id = self.choices.transaction_id().into();
        let req_sent_at = self.clock.read(now);
        let id = self.insert(Box::new(Connection {
            state: State::RequestSent,
            active: true,
            class_version,
            req_sent_at,
            resend_policy,
            transport: req.transport,
            link: (*link).into(),
            extra_paths: ExtraPaths::if_needed(link, alternate.map(offered)),
            alternate_declined: false,
            transaction_id,
            psn,
            peer: None,
            depths: req.depths,
            retry_count,
            ack_timeout: round_trip(&link.path),
            cm_timeout: req.cm_timeout,
            max_resends: max_cm_retries,
            qpn: Some(req.qpn),
            unanswered: None,
            deadline: None,
            ownership: Ownership::Owned,
            owner: 0,
        }));
        let mut request = Request {
            sender: id,
            ece: req.ece,
            service_id: req.service_id,
            node_guid: link.port.node_guid,
            qkey: 0,
            qpn: req.qpn,
            responder_resources: req.depths.responder_resources,
            eecn: 0,
            initiator_depth: req.depths.initiator_depth,
            remote_eecn: 0,
            remote_cm_timeout: req.cm_timeout,
            transport: req.transport,
            flow_control: req.flow_control,
            starting_psn: psn,
            local_cm_timeout: req.cm_timeout,
            retry_count,
            pkey: link.path.pkey,
            mtu: link.path.mtu,
            rdc_exists: false,
            rnr_retry_count: req.rnr_retry_count.min(MAX_RETRIES),
            max_cm_retries,
            srq: req.srq,
            primary: link.for_req(),
            alternate: alternate.map(Link::for_alternate).unwrap_or_default(),
            private_data: req.private_data,
        };
        // An XRC initiator only sends, so it leaves these fields zero (Linux: `cm_format_req`).
        if req.transport == Transport::ExtendedReliable {
            (request.responder_resources, request.srq) = (0, false);
            (request.retry_count, request.rnr_retry_count) = (0, 0);
        }
        self.send_repeatedly(now, id, transaction_id, Message::Request(request));
        id
    }

    /// Makes a connection of a request, for the application to accept or reject. `alternate` is
    /// the link for the request's alternate path; without it, the reply declines that path.
    pub fn admit(&mut self, incoming: Incoming, link: Link, alternate: Option<Link>) -> CommId {
        let request = &incoming.request;
        let requested = request.alternate_path();
        let alternate = alternate
            .zip(requested)
            .map(|(link, path)| Alternate::requested(link, path.ack_timeout));
        let psn = self.choices.psn();
        let id = self.insert(Box::new(Connection {
            state: State::RequestReceived,
            active: false,
            class_version: incoming.class_version,
            req_sent_at: 0,
            resend_policy: ResendPolicy::Announced,
            transport: request.transport,
            link: link.into(),
            extra_paths: ExtraPaths::if_needed(&link, alternate),
            alternate_declined: requested.is_some() && alternate.is_none(),
            transaction_id: incoming.transaction_id,
            psn,
            peer: Some(Peer {
                id: request.sender,
                node_guid: request.node_guid,
                qpn: request.qpn,
                psn: request.starting_psn,
                rnr_retry_count: request.rnr_retry_count,
                initiator_depth: request.initiator_depth,
                ack_delay: request.primary.ack_timeout,
            }),
            depths: ReadDepths::from_req(request),
            retry_count: request.retry_count,
            ack_timeout: round_trip(&link.path).min(MAX_ASKED_ACK_TIMEOUT),
            cm_timeout: request.local_cm_timeout,
            max_resends: request.max_cm_retries,
            qpn: None,
            unanswered: None,
            deadline: None,
            ownership: Ownership::Owned,
            owner: 0,
        }));
        if incoming.class_version == BESIDE_KERNEL_VERSION {
            self.schedule_mra(incoming.at, id);
        }
        id
    }

    /// Answers a request with REJ, as it will answer late copies. No connection is held for it.
    pub fn refuse(&mut self, incoming: Incoming, reason: RejectReason) {
        let reject = Reject::new(CommId(0), incoming.request.sender, Answered::Request, reason);
        let now = Duration::from_nanos(self.clock.read(incoming.at));
        self.closed.refuse(now, &incoming.via, &incoming.request, reject.clone());
        self.reject_incoming(&incoming, reject);
    }

    /// Sends a REJ for a request that has no connection.
    pub(crate) fn reject_incoming(&mut self, incoming: &Incoming, reject: Reject) {
        self.transmit(
            incoming.via,
            (incoming.class_version, incoming.transaction_id),
            Message::Reject(reject),
        );
        self.push_closed(incoming.comm_ids());
    }

    /// Drops a request without an answer, so that the peer sends it again.
    pub fn ignore(&mut self, incoming: Incoming, cause: Dropped) {
        let comm_ids = incoming.comm_ids();
        let Incoming { via, class_version, transaction_id, request, .. } = incoming;
        let request = CmMad { class_version, transaction_id, message: Message::Request(request) };
        if let Some(mra) = request.mra_if_delayed() {
            self.transmit(via, (class_version, transaction_id), mra.message);
        }
        self.push_closed(comm_ids);
        self.counters.count_drop(cause);
    }

    /// Sets the read depths that our queue pair and our reply will have, in place of the request's.
    pub fn set_depths(&mut self, id: CommId, depths: ReadDepths) -> Result<(), WrongState> {
        self.in_state(id, State::RequestReceived)?.depths = depths;
        Ok(())
    }

    /// Sets the PSN that our queue pair expects first, before accepting.
    pub fn set_psn(&mut self, id: CommId, psn: Psn) -> Result<(), WrongState> {
        self.in_state(id, State::RequestReceived)?.psn = psn;
        Ok(())
    }

    /// Sends REP.
    pub fn accept(
        &mut self,
        now: Instant,
        id: CommId,
        acceptance: &RepParams,
    ) -> Result<(), WrongState> {
        self.accept_with(now, id, acceptance, ResendPolicy::Announced)
    }

    /// Sends REP, and gives the connection this policy.
    pub fn accept_with(
        &mut self,
        now: Instant,
        id: CommId,
        acceptance: &RepParams,
        resend_policy: ResendPolicy,
    ) -> Result<(), WrongState> {
        let connection = self.in_state(id, State::RequestReceived)?;
        (connection.qpn, connection.resend_policy) = (Some(acceptance.qpn), resend_policy);
        let mut reply = Reply {
            sender: id,
            receiver: connection.peer_id(),
            ece: acceptance.ece,
            qkey: 0,
            qpn: acceptance.qpn,
            eecn: 0,
            starting_psn: connection.psn,
            responder_resources: connection.depths.responder_resources,
            initiator_depth: connection.depths.initiator_depth,
            target_ack_delay: connection.link.port.ack_delay,
            failover: if connection.alternate_declined {
                FAILOVER_REJECTED
            } else {
                FAILOVER_ACCEPTED
            },
            flow_control: acceptance.flow_control,
            rnr_retry_count: acceptance.rnr_retry_count.min(MAX_RETRIES),
            srq: acceptance.srq,
            node_guid: connection.link.port.node_guid,
            private_data: acceptance.private_data,
        };
        // An XRC target puts its QPN into the EECN field, and sends no requests (Linux:
        // `cm_format_rep`).
        if connection.is_xrc_target() {
            (reply.eecn, reply.qpn, reply.srq) = (acceptance.qpn.0, Qpn(0), true);
            (reply.initiator_depth, reply.flow_control) = (0, false);
        }
        self.send_until_answered(now, id, State::ReplySent, Message::Reply(reply));
        Ok(())
    }

    /// Sends RTU, once our queue pair is in RTS.
    pub fn send_rtu(&mut self, now: Instant, id: CommId) -> Result<(), WrongState> {
        let connection = self.in_state(id, State::ReplyReceived)?;
        let (rtu, req_sent_at) = (connection.rtu(id), connection.req_sent_at);
        let took = self.clock.read(now).saturating_sub(req_sent_at);
        self.counters.setup.count(Duration::from_nanos(took));
        self.send(id, Message::Rtu(rtu));
        self.set_state(now, id, State::Established);
        Ok(())
    }

    /// Establishes the passive side: on an RTU, or as `rdma_notify` does, on data that arrives in
    /// the place of a lost one (Linux: `cm_establish`).
    pub fn notify(&mut self, now: Instant, id: CommId) -> Result<(), WrongState> {
        self.in_state(id, State::ReplySent)?;
        self.set_state(now, id, State::Established);
        self.push_event(id, Event::Established);
        Ok(())
    }

    /// Refuses a request or reply, or withdraws our reply, with REJ. Only the last leads to
    /// time-wait, as the peer may already be sending data (Linux: `cm_send_rej_locked`).
    pub fn reject(
        &mut self,
        now: Instant,
        id: CommId,
        reason: RejectReason,
        private_data: [u8; 148],
    ) -> Result<(), WrongState> {
        let (answered, next) = match self.state(id) {
            State::RequestReceived => (Answered::Request, State::Idle),
            State::ReplyReceived => (Answered::Reply, State::Idle),
            State::ReplySent => (Answered::Other, State::TimeWait),
            other => return Err(WrongState(other)),
        };
        let reject = Reject::new(id, self.connection(id).peer_id(), answered, reason);
        self.close_with(now, id, next, Reject { private_data, ..reject });
        Ok(())
    }

    /// Sends DREQ, or DREP if the peer's DREQ came first.
    pub fn disconnect(&mut self, now: Instant, id: CommId) -> Result<(), WrongState> {
        match self.state(id) {
            State::Established => {
                let transaction_id = self.choices.transaction_id().into();
                let connection = self.connection(id);
                connection.transaction_id = transaction_id;
                let peer = connection.peer.ok_or(WrongState(State::Established))?;
                let request = DisconnectRequest {
                    sender: id,
                    receiver: peer.id,
                    receiver_qpn: peer.qpn,
                    private_data: [0; 220],
                };
                self.send_until_answered(
                    now,
                    id,
                    State::DisconnectSent,
                    Message::DisconnectRequest(request),
                );
            }
            State::DisconnectReceived => {
                let reply = self.connection(id).rtu(id);
                self.send(id, Message::DisconnectReply(reply));
                self.close(now, id, State::TimeWait, None);
            }
            other => return Err(WrongState(other)),
        }
        Ok(())
    }

    /// Gives up a connection in any state, and tells the peer. Its DREQ is still resent, and its
    /// comm ID stays taken through time-wait, but it raises no more events.
    ///
    /// Each state sends the message that Linux's `cm_destroy_id` sends. Linux does not resend the
    /// DREQ.
    pub fn release(&mut self, now: Instant, id: CommId) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        connection.ownership = Ownership::Released;
        match connection.state {
            State::RequestSent => self.cancel_request(now, id),
            // Other processes may go on using an XRC target, so no DREQ is sent.
            State::Established if connection.is_xrc_target() => {
                self.close(now, id, State::Idle, None)
            }
            State::RequestReceived | State::ReplySent | State::ReplyReceived => {
                self.reject(now, id, RejectReason::Consumer, [0; 148])
                    .expect("these states can reject");
            }
            State::Established | State::DisconnectReceived => {
                self.disconnect(now, id).expect("these states can disconnect");
            }
            State::DisconnectSent | State::TimeWait => {}
            State::Idle => self.set_state(now, id, State::Idle),
        }
    }

    /// Withdraws our REQ with a REJ of reason "timeout". We have not learnt the peer's comm ID, so
    /// the peer finds the connection by our GUID and comm ID (Linux: `cm_acquire_rejected_id`).
    fn cancel_request(&mut self, now: Instant, id: CommId) {
        let reject = self.timeout_rejection(id, CommId(0), Answered::Other);
        self.send(id, Message::Reject(reject));
        self.set_state(now, id, State::Idle);
    }

    /// Refuses the REP that we have received, as the peer may have given up on it.
    pub(crate) fn reject_reply_as_timed_out(&mut self, now: Instant, id: CommId) {
        let peer = self.connection(id).peer_id();
        let reject = self.timeout_rejection(id, peer, Answered::Reply);
        self.close_with(now, id, State::Idle, reject);
    }

    /// Sends a REJ, and keeps it for any message that the peer repeats.
    fn close_with(&mut self, now: Instant, id: CommId, next: State, reject: Reject) {
        self.send(id, Message::Reject(reject.clone()));
        self.close(now, id, next, Some(reject));
    }

    /// Linux ignores a REJ of reason "timeout" that lacks our GUID, whatever comm IDs it has.
    fn timeout_rejection(&mut self, id: CommId, peer: CommId, answered: Answered) -> Reject {
        let guid = self.connection(id).link.port.node_guid.0.to_be_bytes();
        let info = AdditionalInfo::new(&guid).expect("a GUID fits");
        Reject { info, ..Reject::new(id, peer, answered, RejectReason::Timeout) }
    }
}
