//! What each message from a peer does in each state. `docs/states.md` has the full table.
//!
//! `id::Manager` feeds the MADs in, and each handler names its counterpart in Linux. A lost message
//! shows as a repeat of the one before: a lost REP is handled in `on_request`, a lost RTU in
//! `on_repeated_reply`, and a lost DREP in `on_dreq`. The end that misses the answer resends in
//! `timers`, unless data or a LAP takes the place of its RTU.

use std::time::{Duration, Instant};

use ibcm_mad::cm::{
    Answered, CmMad, DisconnectRequest, Message, Mra, Reject, RejectReason, Reply, Rtu, Transport,
};
use ibcm_mad::{CommId, Guid, Qpn};

use crate::connection::{Ownership, Peer, bounded};
use crate::link::ack_timeout;
use crate::paths::FAILOVER_ACCEPTED;
use crate::peer_key::PeerKey;
use crate::{Dropped, Endpoint, Event, Incoming, ReadDepths, SERVICE_TIMEOUT, State, Via};

pub(crate) type Outcome = Result<(), Dropped>;

impl Endpoint {
    /// Takes a MAD from the wire. If it is a new request, the caller decides what becomes of it.
    pub fn receive(&mut self, now: Instant, via: Via, bytes: &[u8]) -> Option<Incoming> {
        self.receive_parsed(now, via, CmMad::parse(bytes).as_ref().ok())
    }

    /// Takes a MAD that the caller has parsed, or with `None` counts one that would not parse.
    #[inline]
    pub fn receive_parsed(
        &mut self,
        now: Instant,
        via: Via,
        mad: Option<&CmMad>,
    ) -> Option<Incoming> {
        self.counters.received += 1;
        let outcome = match mad {
            None => Err(Dropped::Malformed),
            Some(mad) if !mad.has_known_version() => Err(Dropped::Unsupported),
            Some(&CmMad {
                class_version,
                transaction_id,
                message: Message::Request(ref request),
            }) => {
                let request = request.clone();
                return self.on_request(Incoming {
                    at: now,
                    via,
                    class_version,
                    transaction_id,
                    request,
                });
            }
            Some(mad) => self.dispatch(now, &via, mad),
        };
        if let Err(cause) = outcome {
            self.counters.count_drop(cause);
        }
        None
    }

    /// Takes a message for a connection that exists.
    fn dispatch(&mut self, now: Instant, via: &Via, mad: &CmMad) -> Outcome {
        let transaction_id = mad.transaction_id;
        match &mad.message {
            Message::Mra(mra) => self.on_mra(now, via, transaction_id, mra),
            Message::Reject(reject) => self.on_reject(now, via, reject.clone()),
            Message::Reply(reply) => self.on_reply(now, via, reply).inspect_err(|&cause| {
                if cause == Dropped::UnknownConnection {
                    self.reject_late_reply(via, mad);
                }
            }),
            Message::Rtu(rtu) => self.on_rtu(now, via, rtu),
            Message::DisconnectRequest(request) => {
                self.on_dreq(now, via, (mad.class_version, transaction_id), request)
            }
            Message::DisconnectReply(reply) => self.on_drep(now, via, reply),
            Message::LoadAlternatePath(proposal) => self.on_lap(now, via, transaction_id, proposal),
            Message::AlternatePathResponse(response) => self.on_apr(via, transaction_id, response),
            Message::Request(_) | Message::SidrRequest(_) | Message::SidrReply(_) => {
                Err(Dropped::Unsupported)
            }
        }
    }

    /// The state of the connection that a message names, if it comes from that connection's peer.
    /// `sender` is `None` for an answer to our REQ, which is how we learn the peer's comm ID.
    #[inline]
    pub(crate) fn find(
        &self,
        via: &Via,
        id: CommId,
        sender: Option<CommId>,
    ) -> Result<State, Dropped> {
        let connection = self
            .connections
            .get(&id)
            .filter(|connection| {
                connection.state != State::Idle && connection.peer.map(|peer| peer.id) == sender
            })
            .ok_or(Dropped::UnknownConnection)?;
        if !connection.is_from_peer(via) {
            return Err(Dropped::WrongSender);
        }
        Ok(connection.state)
    }

    /// Handles a REQ, and returns it if it is new. As in Linux's `cm_match_req`, a known comm ID
    /// means a repeat, and a known QPN means a stale connection.
    ///
    /// A repeat gets an MRA while the application decides, where Linux's `cm_dup_req_handler` only
    /// repeats one that it has sent. Once we have accepted, a repeat gets our REP again, where
    /// Linux leaves that to its timer.
    #[inline(never)]
    fn on_request(&mut self, incoming: Incoming) -> Option<Incoming> {
        let (now, via, request) = (incoming.at, &incoming.via, &incoming.request);
        if let Some(id) =
            self.find_by_peer_key(via, |at| PeerKey::comm_id(at, request.node_guid, request.sender))
        {
            match self.state(id) {
                State::RequestReceived => self.send_mra(id, Answered::Request),
                State::ReplySent => self.resend(id),
                _ => self.counters.count_drop(Dropped::Duplicate),
            }
            return None;
        }
        let clock = Duration::from_nanos(self.clock.read(now));
        if let Some(reject) = self.closed.answer(clock, via, request) {
            self.reject_incoming(&incoming, reject);
            return None;
        }
        let old = self.find_by_peer_key(via, |at| {
            PeerKey::qpn(at, request.node_guid, request.qpn, incoming.class_version)
        });
        // After a REJ for its MTU, a requester asks again with a smaller one and the same QPN. A
        // late copy of the first REQ must not end the second connection as stale.
        if let Some(old) = old
            && self.connections[&old].link.path.mtu.min(request.mtu) != request.mtu
        {
            self.refuse(incoming, RejectReason::InvalidMtu);
            return None;
        }
        if self.end_if_stale(now, old) {
            self.refuse(incoming, RejectReason::StaleConnection);
            return None;
        }
        Some(incoming)
    }

    /// Disconnects `old`, if there is one, and returns whether there is. A peer that offers a queue
    /// pair to which we are connected has forgotten that connection (Linux: `cm_match_req`,
    /// `cm_rep_handler`).
    pub(crate) fn end_if_stale(&mut self, now: Instant, old: Option<CommId>) -> bool {
        let Some(old) = old else { return false };
        match self.state(old) {
            State::Established => self.disconnect(now, old).expect("it is established"),
            // The peer is reachable again. Its DREP frees the QPN for its next attempt.
            State::DisconnectSent => self.resend(old),
            _ => {}
        }
        true
    }

    /// Tells the peer that the application is slow.
    pub(crate) fn send_mra(&mut self, id: CommId, answered: Answered) {
        self.send(id, self.mra(id, answered));
    }

    pub(crate) fn mra(&self, id: CommId, answered: Answered) -> Message {
        Message::Mra(Mra {
            sender: id,
            receiver: self.connections[&id].peer_id(),
            answered,
            service_timeout: SERVICE_TIMEOUT,
            private_data: [0; 222],
        })
    }

    /// Handles an MRA. The wait becomes its service timeout plus our ACK timeout, and a repeated
    /// MRA does not extend it (Linux: `cm_mra_handler`). With early resends, `EarlyResend::extend`
    /// keeps the time instead.
    fn on_mra(&mut self, now: Instant, via: &Via, transaction_id: u64, mra: &Mra) -> Outcome {
        let id = mra.receiver;
        let sender = (mra.answered != Answered::Request).then_some(mra.sender);
        let state = self.find(via, id, sender)?;
        let awaited = match mra.answered {
            Answered::Request => state == State::RequestSent,
            Answered::Reply => state == State::ReplySent,
            Answered::Other => self.awaits_apr(id, transaction_id),
            _ => false,
        };
        if !awaited {
            return Err(Dropped::Unexpected);
        }
        self.restore_wait(now, id);
        let now = self.clock.read(now);
        let connection = self.connection(id);
        let unanswered = connection.unanswered.as_mut().ok_or(Dropped::Unexpected)?;
        let extra_time =
            bounded(mra.service_timeout.nanos()) + bounded(connection.ack_timeout.nanos());
        let is_repeat = std::mem::replace(&mut unanswered.extended_by_mra, true);
        if let Some(early_resend) = &mut unanswered.early_resend {
            early_resend.extend(now, extra_time, unanswered.resends_left);
            return Ok(());
        }
        if is_repeat {
            return Err(Dropped::Duplicate);
        }
        unanswered.interval = extra_time;
        self.restart_resend_timer(now, id);
        Ok(())
    }

    /// Handles a REJ. One of reason "timeout" is matched by the GUID in its additional information
    /// (Linux: `cm_acquire_rejected_id`). The next state is that of Linux's `cm_rej_handler`.
    fn on_reject(&mut self, now: Instant, via: &Via, reject: Reject) -> Outcome {
        let (id, sender) = match (reject.reason, reject.answered, reject.info.bytes().first_chunk())
        {
            (RejectReason::Timeout, _, Some(&guid)) => {
                let key = |at| PeerKey::comm_id(at, Guid(u64::from_be_bytes(guid)), reject.sender);
                (
                    self.find_by_peer_key(via, key).ok_or(Dropped::UnknownConnection)?,
                    Some(reject.sender),
                )
            }
            (_, Answered::Request, _) => (reject.receiver, None),
            // The peer withdraws a REP that we never saw.
            _ if self.state(reject.receiver) == State::RequestSent => (reject.receiver, None),
            _ => (reject.receiver, Some(reject.sender)),
        };
        let next = match self.find(via, id, sender)? {
            State::RequestSent | State::RequestReceived | State::ReplySent
                if reject.reason != RejectReason::StaleConnection =>
            {
                State::Idle
            }
            State::DisconnectReceived | State::TimeWait | State::Idle => {
                return Err(Dropped::Unexpected);
            }
            _ => State::TimeWait,
        };
        self.counters.rejects_received.count(reject.reason);
        let (reason, answered) = (reject.reason, reject.answered);
        self.push_event(id, Event::Rejected(Box::new(reject)));
        // The loss detector measures how fast the peer's application answers, so a REJ from the
        // peer's CM does not count.
        if answered == Answered::Request && reason == RejectReason::Consumer {
            self.record_answer(now, id);
        }
        match reason {
            // The request is not remembered as closed: the peer may resend its REQ, to get a REP
            // with another queue pair.
            RejectReason::StaleConnection => self.set_state(now, id, next),
            _ => self.close(now, id, next, None),
        }
        Ok(())
    }

    /// Handles a REP (Linux: `cm_rep_handler`). A known comm ID means a repeat, and a known QPN
    /// means a stale connection. Otherwise the REP settles the read depths and the ACK timeout.
    fn on_reply(&mut self, now: Instant, via: &Via, reply: &Reply) -> Outcome {
        let id = reply.receiver;
        if self.state(id) != State::RequestSent {
            return self.on_repeated_reply(via, reply);
        }
        self.find(via, id, None)?;
        let origin = self.connection(id).link.origin();
        if self.by_peer_key.contains_key(&PeerKey::comm_id(origin, reply.node_guid, reply.sender)) {
            return Err(Dropped::Duplicate);
        }
        let is_xrc = self.connection(id).transport == Transport::ExtendedReliable;
        let qpn = if is_xrc { Qpn(reply.eecn) } else { reply.qpn };
        let queue_pair =
            PeerKey::qpn(origin, reply.node_guid, qpn, self.connection(id).class_version);
        if self.end_if_stale(now, self.by_peer_key.get(&queue_pair).copied()) {
            // Our REQ goes on being resent, but not early: each copy is a new request to the peer.
            self.record_answer(now, id);
            let due = self.connection(id).unanswered.as_ref().map(|unanswered| unanswered.due);
            self.set_deadline(id, due);
            let reject =
                Reject::new(id, reply.sender, Answered::Reply, RejectReason::StaleConnection);
            self.send(id, Message::Reject(reject));
            return Ok(());
        }
        let connection = self.connection(id);
        connection.peer = Some(Peer {
            id: reply.sender,
            node_guid: reply.node_guid,
            qpn,
            psn: reply.starting_psn,
            rnr_retry_count: reply.rnr_retry_count,
            initiator_depth: reply.initiator_depth,
            ack_delay: reply.target_ack_delay,
        });
        connection.depths = ReadDepths::from_rep(reply);
        connection.ack_timeout = ack_timeout(reply.target_ack_delay, &connection.link.path);
        if let Some(offered) = connection.alternate() {
            let alternate = connection.with_ack_timeout(offered.link);
            connection.extra_paths().alternate =
                (reply.failover == FAILOVER_ACCEPTED).then_some(alternate);
        }
        self.index_peer_keys(id);
        self.record_answer(now, id);
        self.set_state(now, id, State::ReplyReceived);
        self.push_event(id, Event::Replied(Reply { qpn, ..*reply }));
        Ok(())
    }

    /// Handles a REP that comes again. If we are established, our RTU was lost and is sent again.
    /// If the application is still deciding, the peer gets an MRA (Linux: `cm_dup_rep_handler`).
    fn on_repeated_reply(&mut self, via: &Via, reply: &Reply) -> Outcome {
        let id = reply.receiver;
        match self.find(via, id, Some(reply.sender))? {
            State::ReplyReceived => self.send_mra(id, Answered::Reply),
            State::Established => {
                self.send(id, Message::Rtu(Rtu::new(id, reply.sender)));
            }
            _ => return Err(Dropped::Duplicate),
        }
        Ok(())
    }

    /// Handles an RTU, which establishes the passive side (Linux: `cm_rtu_handler`). While it does
    /// not come, `timers` resends our REP, and arriving data can replace it (`notify`).
    fn on_rtu(&mut self, now: Instant, via: &Via, rtu: &Rtu) -> Outcome {
        match self.find(via, rtu.receiver, Some(rtu.sender))? {
            State::Established => Err(Dropped::Duplicate),
            // The peer has only just become established. It drops a DREQ that comes before that, so
            // ours is sent again.
            State::DisconnectSent => {
                self.resend(rtu.receiver);
                Ok(())
            }
            State::ReplySent => {
                self.record_answer(now, rtu.receiver);
                self.notify(now, rtu.receiver).map_err(|_| Dropped::Unexpected)
            }
            _ => Err(Dropped::Unexpected),
        }
    }

    /// Handles a DREQ, which must name our QPN. An unknown connection and one in time-wait get a
    /// DREP at once (Linux: `cm_dreq_handler`).
    fn on_dreq(
        &mut self,
        now: Instant,
        via: &Via,
        header @ (_, transaction_id): (u8, u64),
        request: &DisconnectRequest,
    ) -> Outcome {
        let id = request.receiver;
        match self.find(via, id, Some(request.sender)) {
            Ok(_) if self.connection(id).qpn != Some(request.receiver_qpn) => {
                Err(Dropped::Unexpected)
            }
            // Our DREP was lost, or we have restarted. The peer waits for one all the same.
            Ok(State::TimeWait) | Err(Dropped::UnknownConnection) => {
                self.transmit(*via, header, Message::DisconnectReply(Rtu::new(id, request.sender)));
                Ok(())
            }
            Ok(State::ReplySent | State::Established | State::DisconnectSent) => {
                self.connection(id).transaction_id = transaction_id;
                self.take_dreq(now, id);
                Ok(())
            }
            Ok(State::DisconnectReceived) => Err(Dropped::Duplicate),
            Ok(_) => Err(Dropped::Unexpected),
            Err(cause) => Err(cause),
        }
    }

    /// Tells the application of the peer's DREQ. A released connection answers with DREP at once.
    fn take_dreq(&mut self, now: Instant, id: CommId) {
        self.set_state(now, id, State::DisconnectReceived);
        self.push_event(id, Event::DisconnectRequested);
        if self.connection(id).is_released() {
            self.release(now, id);
        }
    }

    /// Does what the peer's DREQ would, for a peer that is known to have died without sending one.
    pub fn on_peer_death(&mut self, now: Instant, id: CommId) {
        if let State::ReplySent | State::Established | State::DisconnectSent = self.state(id) {
            self.take_dreq(now, id);
        }
    }

    /// Handles a DREP, which also counts after two DREQs have crossed (Linux: `cm_drep_handler`).
    fn on_drep(&mut self, now: Instant, via: &Via, reply: &Rtu) -> Outcome {
        let id = reply.receiver;
        match self.find(via, id, Some(reply.sender))? {
            State::DisconnectSent | State::DisconnectReceived => {
                let connection = self.connection(id);
                if !connection.is_released() {
                    connection.ownership = Ownership::DrepReceived;
                }
                self.record_answer(now, id);
                self.close(now, id, State::TimeWait, None);
                self.push_event(id, Event::Disconnected);
                Ok(())
            }
            State::TimeWait => Err(Dropped::Duplicate),
            _ => Err(Dropped::Unexpected),
        }
    }
}
