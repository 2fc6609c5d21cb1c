//! Finds the client for each MAD from the wire, and updates the connection's record.
//!
//! A new REQ or SIDR_REQ goes to the listener of its service ID. Most other messages go to the slot
//! that is encoded in the receiver's comm ID.

use std::time::Duration;

use ibcm_cm_core::id::Arrival;
use ibcm_cm_core::{PortId, State, Via};
use ibcm_mad::cm::{
    self, Answered, CmMad, Message, Reject, RejectReason, Reply, Request, Rtu, SidrStatus,
};
use ibcm_mad::{CommId, Guid, Qpn, ServiceId};

use super::record::Peer;
use super::{Availability, Output, Record, Router, lookup_refusal};
use crate::Slot;

/// All that routing needs to know about a received MAD besides its message.
struct Arriving<'a> {
    now: Duration,
    via: Via,
    class_version: u8,
    transaction_id: u64,
    arrival: Result<Arrival, RejectReason>,
    availability: &'a dyn Fn(Slot, PortId) -> Availability,
}

/// The client that gets a MAD, `None` if the router has dealt with it, or the cause of its drop.
type Verdict = Result<Option<Slot>, &'static str>;

impl Arriving<'_> {
    /// Whether the slot has a live client. It fails if that client cannot take the MAD at present.
    /// Call it before changing a record, so that a dropped MAD changes nothing.
    fn lives(&self, slot: Slot) -> Result<bool, &'static str> {
        match (self.availability)(slot, self.via.port) {
            Availability::NotNow(cause) => Err(cause),
            availability => Ok(availability == Availability::Ready),
        }
    }

    fn owner(&self, id: CommId) -> Result<Slot, &'static str> {
        self.lives(Slot::of(id))?.then_some(Slot::of(id)).ok_or("no_owner")
    }

    fn peer(&self, id: CommId, node_guid: Guid, qpn: Qpn) -> Peer {
        Peer { origin: self.via.origin(), id, node_guid, qpn }
    }
}

impl Router {
    /// Takes a MAD from the wire, parsed unless it is malformed. `availability` says
    /// whether a client can be given one from that port.
    pub fn incoming(
        &mut self,
        now: Duration,
        via: Via,
        (bytes, mad): (Vec<u8>, Option<&CmMad>),
        arrival: Result<Arrival, RejectReason>,
        availability: &dyn Fn(Slot, PortId) -> Availability,
    ) {
        let records = self.table.len();
        let verdict = match mad {
            Some(mad @ &CmMad { class_version, transaction_id, ref message })
                if mad.has_known_version() =>
            {
                self.route(
                    &Arriving { now, via, class_version, transaction_id, arrival, availability },
                    message,
                )
            }
            Some(_) => Err("unsupported"),
            None => Err("malformed"),
        };
        let is_drep = mad.is_some_and(|mad| matches!(mad.message, Message::DisconnectReply(_)));
        match verdict {
            Ok(Some(owner)) if is_drep && self.table.len() < records => {
                self.outputs.push_back(Output::DeliverLast(owner, via, bytes))
            }
            Ok(Some(owner)) => self.outputs.push_back(Output::Deliver(owner, via, bytes, arrival)),
            Ok(None) => {}
            Err(cause) => {
                self.count_drop(cause);
                mad.into_iter().for_each(|mad| self.acknowledge(via, mad));
            }
        }
    }

    fn route(&mut self, mad: &Arriving<'_>, message: &Message) -> Verdict {
        match message {
            Message::Request(request) => self.on_request(mad, request),
            Message::Reply(reply) => self.on_reply(mad, reply),
            Message::Reject(reject) => self.on_reject(mad, reject),
            Message::Rtu(rtu) => self.on_rtu(mad, rtu),
            Message::DisconnectRequest(request) => self.on_disconnect_request(mad, request),
            Message::DisconnectReply(reply) => self.on_disconnect_reply(mad, reply),
            Message::SidrRequest(request) => match self.listener(mad, request.service_id) {
                Ok(owner) => {
                    mad.lives(owner)?;
                    self.lookups.insert(
                        mad.now,
                        owner,
                        &mad.via,
                        request.request_id,
                        mad.class_version,
                    );
                    Ok(Some(owner))
                }
                Err(reason) => {
                    // A service with no listener is unsupported, as in Linux's
                    // `cm_sidr_req_handler`.
                    let unheard = reason == RejectReason::InvalidServiceId;
                    let status =
                        if unheard { SidrStatus::Unsupported } else { SidrStatus::Rejected };
                    self.answer(mad, lookup_refusal(request, status))
                }
            },
            Message::SidrReply(reply) => mad.owner(CommId(reply.request_id)).map(Some),
            Message::Mra(mra) => mad.owner(mra.receiver).map(Some),
            Message::LoadAlternatePath(proposal) => mad.owner(proposal.receiver).map(Some),
            Message::AlternatePathResponse(response) => mad.owner(response.receiver).map(Some),
        }
    }

    fn answer(&mut self, mad: &Arriving<'_>, message: Message) -> Verdict {
        self.send(mad.via, (mad.class_version, mad.transaction_id), message);
        Ok(None)
    }

    /// Finds the client that listens for a request, or the REJ reason that a client would give.
    fn listener(&self, mad: &Arriving<'_>, service: ServiceId) -> Result<Slot, RejectReason> {
        let port = mad.via.port;
        let mut on_port = (self.listeners.get(&service).into_iter().flatten())
            .filter(|(_, binding)| binding.port.is_none_or(|own| own == port))
            .filter(|&&(owner, _)| (mad.availability)(owner, port) != Availability::Nobody)
            .peekable();
        on_port.peek().ok_or(RejectReason::InvalidServiceId)?;
        let arrival = mad.arrival?;
        let taker = on_port.find(|(_, binding)| binding.takes(&arrival).is_some());
        taker.map(|&(owner, _)| owner).ok_or(RejectReason::Consumer)
    }

    /// Checks for a stale connection, as Linux's `cm_match_req` and `cm_rep_handler` do: the peer
    /// offers a queue pair that is still connected. The old connection's client is told to end it.
    ///
    /// Only the connections of other clients than `owner` count, because `owner` checks its own.
    fn is_stale(&mut self, mad: &Arriving<'_>, owner: Option<Slot>, peer: Peer) -> bool {
        let found = self.table.with_queue_pair(&mad.via, peer.node_guid, peer.qpn);
        let Some((key, old)) = found
            .filter(|(_, old)| Some(old.owner) != owner && old.class_version == mad.class_version)
        else {
            return false;
        };
        if (mad.availability)(old.owner, old.via.port) == Availability::Nobody {
            self.table.remove(key);
            return false;
        }
        self.outputs.extend(old.ours.map(|(id, _)| Output::Stale(old.owner, id)));
        // The old client may be stopped, and the peer's next attempt must not wait for it.
        self.table.change(key, |old| old.state = State::TimeWait);
        true
    }

    fn on_request(&mut self, mad: &Arriving<'_>, request: &Request) -> Verdict {
        // A duplicate REQ goes to the client that got the first copy.
        if let Some((key, record)) = self.table.with_peer_id(&mad.via, request.sender) {
            let owner = record.owner;
            mad.lives(owner)?.then_some(()).ok_or("no_owner")?;
            // The first MRA may have been lost.
            if record.class_version == cm::BESIDE_KERNEL_VERSION
                && record.since + ibcm_cm_core::MRA_DELAY < mad.now
            {
                self.mras.push_front((mad.now, key));
            }
            self.table.change(key, |record| record.copies = record.copies.saturating_add(1));
            return Ok(Some(owner));
        }
        if let Some(reject) = self.refused.answer(mad.now, &mad.via, request) {
            return self.answer(mad, Message::Reject(reject));
        }
        let peer = mad.peer(request.sender, request.node_guid, request.qpn);
        let listener = self.listener(mad, request.service_id);
        let is_stale = self.is_stale(mad, listener.ok(), peer);
        let owner = match if is_stale { Err(RejectReason::StaleConnection) } else { listener } {
            Ok(owner) => owner,
            Err(reason) => {
                let reject = Reject::new(CommId(0), request.sender, Answered::Request, reason);
                self.refused.refuse(mad.now, &mad.via, request, reject.clone());
                return self.answer(mad, Message::Reject(reject));
            }
        };
        mad.lives(owner)?;
        if !self.has_room(owner) {
            return Err("quota");
        }
        let record = Record::of_request(
            mad.now,
            owner,
            mad.via,
            (mad.class_version, mad.transaction_id),
            request,
        );
        let key = self.table.add(record.into_passive(peer));
        if mad.class_version == cm::BESIDE_KERNEL_VERSION {
            self.mras.push_back((mad.now + ibcm_cm_core::MRA_DELAY, key));
        }
        Ok(Some(owner))
    }

    fn on_reply(&mut self, mad: &Arriving<'_>, reply: &Reply) -> Verdict {
        // In ibcm's own class version, a REP for a client that has gone is rejected at once.
        if mad.class_version == cm::BESIDE_KERNEL_VERSION && !mad.lives(Slot::of(reply.receiver))? {
            let reject =
                Reject::new(reply.receiver, reply.sender, Answered::Reply, RejectReason::Timeout);
            return self.answer(mad, Message::Reject(reject));
        }
        let owner = mad.owner(reply.receiver)?;
        let awaits = |(_, record): &(_, &Record)| {
            record.state == State::RequestSent && record.via.is_same_peer(&mad.via)
        };
        if let Some((key, record)) = self.table.with_our_id(reply.receiver).filter(awaits) {
            // An XRC REP has its QPN in the EECN field, as in Linux's `cm_rep_get_qpn`.
            let qpn = if record.is_xrc { Qpn(reply.eecn) } else { reply.qpn };
            let peer = mad.peer(reply.sender, reply.node_guid, qpn);
            if self.is_stale(mad, Some(owner), peer) {
                let reason = RejectReason::StaleConnection;
                let reject = Reject::new(reply.receiver, reply.sender, Answered::Reply, reason);
                return self.answer(mad, Message::Reject(reject));
            }
            self.table.change(key, |record| {
                (record.state, record.peer) = (State::ReplyReceived, Some(peer));
            });
        }
        Ok(Some(owner))
    }

    fn on_reject(&mut self, mad: &Arriving<'_>, reject: &Reject) -> Verdict {
        // A requester that gives up may not know our comm ID yet. Its REJ has the reason "timeout"
        // and its GUID, and is matched by the sender's ID, as in Linux's `cm_acquire_rejected_id`.
        let gives_up = reject.reason == RejectReason::Timeout && reject.info.bytes().len() >= 8;
        let found = match gives_up {
            true => self.table.with_peer_id(&mad.via, reject.sender),
            false => self.table.with_our_id(reject.receiver).filter(|(_, record)| {
                let is_unanswered = record.peer.is_none() && record.via.is_same_peer(&mad.via);
                is_unanswered || record.is_with(&mad.via, reject.sender)
            }),
        };
        let Some((key, record)) = found else { return mad.owner(reject.receiver).map(Some) };
        // The peer may reject one copy of our REQ after accepting another. That REJ ends nothing.
        let is_late = !gives_up && reject.answered == Answered::Request && record.peer.is_some();
        let owner = record.owner;
        match (mad.lives(owner)?, is_late) {
            (true, true) => {}
            (true, false) => self.table.change(key, |record| record.state = State::TimeWait),
            (false, true) => return Err("no_owner"),
            (false, false) => {
                self.table.remove(key);
                return Ok(None);
            }
        }
        Ok(Some(owner))
    }

    fn on_rtu(&mut self, mad: &Arriving<'_>, rtu: &Rtu) -> Verdict {
        let owner = mad.owner(rtu.receiver)?;
        if let Some((key, record)) = self.table.with_our_id(rtu.receiver)
            && record.state == State::ReplySent
            && record.is_with(&mad.via, rtu.sender)
        {
            self.outputs
                .push_back(Output::Established(false, mad.now.saturating_sub(record.since)));
            self.table.change(key, |record| record.state = State::Established);
        }
        Ok(Some(owner))
    }

    fn on_disconnect_request(
        &mut self,
        mad: &Arriving<'_>,
        request: &cm::DisconnectRequest,
    ) -> Verdict {
        let (id, sender) = (request.receiver, request.sender);
        let found = self.table.with_our_id(id).filter(|(_, record)| {
            record.is_with(&mad.via, sender) && record.ours == Some((id, request.receiver_qpn))
        });
        let found = found.map(|(key, record)| (key, record.state));
        // With no client to answer, the router sends the DREP. Linux's `cm_dreq_handler` also
        // answers a DREQ for an unknown connection.
        if !mad.lives(Slot::of(id))? {
            if let Some((key, _)) = found {
                self.table.remove(key);
            }
            return self.answer(mad, Message::DisconnectReply(Rtu::new(id, sender)));
        }
        if let Some((key, State::ReplySent | State::Established | State::DisconnectSent)) = found {
            self.table.change(key, |record| {
                (record.state, record.transaction_id) =
                    (State::DisconnectReceived, mad.transaction_id);
            });
        }
        Ok(Some(Slot::of(id)))
    }

    fn on_disconnect_reply(&mut self, mad: &Arriving<'_>, reply: &Rtu) -> Verdict {
        let found = self.table.with_our_id(reply.receiver).filter(|(_, record)| {
            record.state == State::DisconnectSent && record.is_with(&mad.via, reply.sender)
        });
        let (owner, key) = (Slot::of(reply.receiver), found.map(|(key, _)| key));
        if !mad.lives(owner)? {
            self.table.remove(key.ok_or("no_owner")?);
            return Ok(None);
        }
        if let Some(key) = key {
            self.table.remove(key);
        }
        Ok(Some(owner))
    }
}
