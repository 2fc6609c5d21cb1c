//! What the application asks of a connection.

use std::time::{Duration, Instant};

use ibcm_mad::cm::{
    AdditionalInfo, Answered, DisconnectRequest, Ece, Message, Reject, RejectReason, Reply,
    Request, Transport,
};
use ibcm_mad::{CommId, Psn, Qpn, ServiceId, Timeout};

use crate::connection::{Connection, Hold, Peer};
use crate::link::round_trip;
use crate::paths::{Alternate, MorePaths};
use crate::{Dropped, Endpoint, Event, Incoming, Link, ReadDepths, Recovery, State, WrongState};

const MAX_RETRIES: u8 = 7;
const MAX_CM_RETRIES: u8 = 15;
/// What a REP says of the request's alternate path.
pub(crate) const FAILOVER_ACCEPTED: u8 = 0;
const FAILOVER_REJECTED: u8 = 2;

/// What the active side puts into its request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Proposal {
    /// What is asked for.
    pub service_id: ServiceId,
    /// The kind of connection. For XRC we are the initiator.
    pub transport: Transport,
    /// Our vendor options.
    pub ece: Ece,
    /// Our queue pair.
    pub qpn: Qpn,
    /// The PSN that it expects first, unless that is left to chance.
    pub psn: Option<Psn>,
    /// What we offer.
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
    /// The whole field, any header included.
    pub private_data: [u8; 92],
}

/// What the passive side puts into its reply, besides its [read depths](Endpoint::set_depths).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Acceptance {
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
    /// The whole field.
    pub private_data: [u8; 196],
}

pub(crate) fn rejection(
    sender: CommId,
    receiver: CommId,
    answered: Answered,
    reason: RejectReason,
) -> Reject {
    Reject {
        sender,
        receiver,
        answered,
        reason,
        info: AdditionalInfo::EMPTY,
        private_data: [0; 148],
    }
}

impl Endpoint {
    /// Sends REQ, with the smallest MTU of all the paths given.
    pub fn connect(&mut self, now: Instant, link: Link, proposal: &Proposal) -> CommId {
        self.connect_with(now, link, proposal, Recovery::Plain)
    }

    /// Likewise, for a connection with this kind of recovery.
    pub fn connect_with(
        &mut self,
        now: Instant,
        mut link: Link,
        proposal: &Proposal,
        recovery: Recovery,
    ) -> CommId {
        link.path.mtu = link.smallest_mtu();
        if let Some(alternate) = &proposal.alternate {
            link.path.mtu = link.path.mtu.min(alternate.smallest_mtu());
        }
        let alternate =
            proposal.alternate.map(|link| Alternate { link, ack_timeout: round_trip(&link.path) });
        let psn = proposal.psn.unwrap_or_else(|| self.choices.psn());
        let retry_count = proposal.retry_count.min(MAX_RETRIES);
        let max_cm_retries = proposal.max_cm_retries.min(MAX_CM_RETRIES);
        let transaction_id = self.choices.transaction_id().into();
        let asked_at = self.clock.read(now);
        let id = self.insert(Box::new(Connection {
            state: State::RequestSent,
            active: true,
            asked_at,
            recovery,
            transport: proposal.transport,
            link: link.into(),
            more: MorePaths::if_needed(&link, alternate),
            alternate_declined: false,
            transaction_id,
            psn,
            peer: None,
            depths: proposal.depths,
            retry_count,
            ack_timeout: round_trip(&link.path),
            cm_timeout: proposal.cm_timeout,
            max_resends: max_cm_retries,
            qpn: Some(proposal.qpn),
            unanswered: None,
            deadline: None,
            hold: Hold::Held,
        }));
        let mut request = Request {
            sender: id,
            ece: proposal.ece,
            service_id: proposal.service_id,
            node_guid: link.port.node_guid,
            qkey: 0,
            qpn: proposal.qpn,
            responder_resources: proposal.depths.responder_resources,
            eecn: 0,
            initiator_depth: proposal.depths.initiator_depth,
            remote_eecn: 0,
            remote_cm_timeout: proposal.cm_timeout,
            transport: proposal.transport,
            flow_control: proposal.flow_control,
            starting_psn: psn,
            local_cm_timeout: proposal.cm_timeout,
            retry_count,
            pkey: link.path.pkey,
            mtu: link.path.mtu,
            rdc_exists: false,
            rnr_retry_count: proposal.rnr_retry_count.min(MAX_RETRIES),
            max_cm_retries,
            srq: proposal.srq,
            primary: link.described(),
            alternate: proposal
                .alternate
                .map(|link| link.described_as_alternate())
                .unwrap_or_default(),
            private_data: proposal.private_data,
        };
        // An XRC initiator only sends, and its target only receives.
        if proposal.transport == Transport::ExtendedReliable {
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
        let asked = request.alternate_path();
        let alternate =
            alternate.zip(asked).map(|(link, asked)| Alternate::described(link, asked.ack_timeout));
        let psn = self.choices.psn();
        self.insert(Box::new(Connection {
            state: State::RequestReceived,
            active: false,
            asked_at: 0,
            recovery: Recovery::Plain,
            transport: request.transport,
            link: link.into(),
            more: MorePaths::if_needed(&link, alternate),
            alternate_declined: asked.is_some() && alternate.is_none(),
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
            depths: ReadDepths::answering(request),
            retry_count: request.retry_count,
            ack_timeout: round_trip(&link.path),
            cm_timeout: request.local_cm_timeout,
            max_resends: request.max_cm_retries,
            qpn: None,
            unanswered: None,
            deadline: None,
            hold: Hold::Held,
        }))
    }

    /// Answers a request with REJ, as it will answer late copies. No connection is held for it.
    pub fn refuse(&mut self, incoming: Incoming, reason: RejectReason) {
        let reject = rejection(CommId(0), incoming.request.sender, Answered::Request, reason);
        let now = Duration::from_nanos(self.clock.read(incoming.at));
        self.closed.refuse(now, &incoming.via, &incoming.request, reject.clone());
        self.turn_down(&incoming, reject);
    }

    pub(crate) fn turn_down(&mut self, incoming: &Incoming, reject: Reject) {
        self.transmit(incoming.via, incoming.transaction_id, Message::Reject(reject));
        self.note_ending(|_| incoming.names());
    }

    /// Drops a request without an answer, so that the peer sends it again.
    pub fn ignore(&mut self, incoming: Incoming, cause: Dropped) {
        self.note_ending(|_| incoming.names());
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
        acceptance: &Acceptance,
    ) -> Result<(), WrongState> {
        self.accept_with(now, id, acceptance, Recovery::Plain)
    }

    /// Likewise, and gives the connection this kind of recovery.
    pub fn accept_with(
        &mut self,
        now: Instant,
        id: CommId,
        acceptance: &Acceptance,
        recovery: Recovery,
    ) -> Result<(), WrongState> {
        let connection = self.in_state(id, State::RequestReceived)?;
        (connection.qpn, connection.recovery) = (Some(acceptance.qpn), recovery);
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
        if connection.is_xrc_target() {
            (reply.eecn, reply.qpn, reply.srq) = (acceptance.qpn.0, Qpn(0), true);
            (reply.initiator_depth, reply.flow_control) = (0, false);
        }
        self.send_until_answered(now, id, State::ReplySent, Message::Reply(reply));
        Ok(())
    }

    /// Sends RTU, once our queue pair is in RTS.
    pub fn confirm(&mut self, now: Instant, id: CommId) -> Result<(), WrongState> {
        let connection = self.in_state(id, State::ReplyReceived)?;
        let (ready, asked_at) = (connection.confirmation(id), connection.asked_at);
        let took = self.clock.read(now).saturating_sub(asked_at);
        self.counters.setup.count(Duration::from_nanos(took));
        self.send(id, Message::Rtu(ready));
        self.enter(now, id, State::Established);
        Ok(())
    }

    /// Takes arriving data in place of a lost RTU.
    pub fn notify(&mut self, now: Instant, id: CommId) -> Result<(), WrongState> {
        self.in_state(id, State::ReplySent)?;
        self.enter(now, id, State::Established);
        self.report(id, Event::Established);
        Ok(())
    }

    /// Refuses a request or reply, or withdraws our reply, with REJ.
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
        let reject = rejection(id, self.connection(id).peer_id(), answered, reason);
        let reject = Reject { private_data, ..reject };
        self.send(id, Message::Reject(reject.clone()));
        self.close(now, id, next, Some(reject));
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
                let reply = self.connection(id).confirmation(id);
                self.send(id, Message::DisconnectReply(reply));
                self.close(now, id, State::TimeWait, None);
            }
            other => return Err(WrongState(other)),
        }
        Ok(())
    }

    /// Lets go of a connection in any state, and tells the peer. Its DREQ is still resent, and its
    /// comm ID stays taken through time-wait, but it raises no more events.
    pub fn release(&mut self, now: Instant, id: CommId) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        connection.hold = Hold::Released;
        match connection.state {
            State::RequestSent => self.give_up(now, id),
            // Other processes may go on using an XRC target.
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
            State::Idle => self.enter(now, id, State::Idle),
        }
    }

    /// We never learnt the peer's comm ID, so it finds the connection by our GUID and ours.
    fn give_up(&mut self, now: Instant, id: CommId) {
        let guid = self.connection(id).link.port.node_guid.0.to_be_bytes();
        let info = AdditionalInfo::new(&guid).expect("a GUID fits");
        let reject = rejection(id, CommId(0), Answered::Other, RejectReason::Timeout);
        self.send(id, Message::Reject(Reject { info, ..reject }));
        self.enter(now, id, State::Idle);
    }
}
