//! Checks each MAD that a client sends, and updates the connection's record.
//!
//! A client may use only the comm IDs of its slot, and answer only the requests that it was given.

use std::time::Duration;

use ibcm_cm_core::{State, Transmit};
use ibcm_mad::cm::{Answered, CmMad, Message, Mra, Reject, RejectReason, SidrStatus};
use ibcm_mad::{CommId, Qpn};

use super::{Output, Record, RecordKey, Router, lookup_refusal};
use crate::Slot;

/// The error for a client that has sent a MAD with a comm ID outside its slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("it sent a {0} with a comm ID that is not its own")]
pub struct ForeignId(&'static str);

fn sender(message: &Message) -> Option<CommId> {
    match message {
        Message::Mra(Mra { answered, sender, .. })
        | Message::Reject(Reject { answered, sender, .. })
            if *answered != Answered::Request =>
        {
            Some(*sender)
        }
        _ => message.comm_ids()[0],
    }
}

impl Router {
    /// Takes a client's MAD. With a `refusal`, the MAD is not sent, and a request or a REP is
    /// answered with a rejection.
    pub fn outgoing(
        &mut self,
        now: Duration,
        owner: Slot,
        transmit: Transmit,
        refusal: Option<RejectReason>,
    ) -> Result<(), ForeignId> {
        let message = &transmit.mad.message;
        let id = sender(message);
        if id.is_some_and(|id| Slot::of(id) != owner) {
            return Err(ForeignId(message.name()));
        }
        let key = id.and_then(|id| self.table.with_our_id(id)).map(|(key, _)| key);
        let is_new = matches!(message, Message::Request(_)) && key.is_none();
        let excess = is_new && !self.has_room(owner);
        match refusal.or(excess.then_some(RejectReason::NoResources)) {
            Some(reason) => self.refuse(owner, transmit, reason),
            None => match self.follow(now, owner, key, &transmit) {
                Some(()) => self.outputs.push_back(Output::Send(transmit)),
                None => self.count_drop("unasked"),
            },
        }
        Ok(())
    }

    /// Updates the record for a MAD that is about to be sent. Returns `None` if the MAD answers a
    /// request that this client was not given. It must then be dropped, because Linux takes such an
    /// answer from any comm ID (`cm_rep_handler`, `cm_acquire_rejected_id`).
    fn follow(
        &mut self,
        now: Duration,
        owner: Slot,
        key: Option<RecordKey>,
        Transmit { via, mad }: &Transmit,
    ) -> Option<()> {
        let asked = |peer: CommId| {
            let found = self.table.with_peer_id(via, peer);
            found.filter(|(_, record)| record.owner == owner && !record.active).map(|(key, _)| key)
        };
        let (key, next) = match &mad.message {
            Message::Request(request) if key.is_none() => {
                self.table.add(Record::of_request(
                    now,
                    owner,
                    *via,
                    (mad.class_version, mad.transaction_id),
                    request,
                ));
                return Some(());
            }
            Message::Request(_) => (key, State::RequestSent),
            Message::Reply(reply) => (Some(asked(reply.receiver)?), State::ReplySent),
            Message::Mra(mra) if mra.answered == Answered::Request => {
                return asked(mra.receiver).map(drop);
            }
            Message::Reject(reject) if reject.answered == Answered::Request => {
                (Some(asked(reject.receiver)?), State::TimeWait)
            }
            Message::Reject(reject) => {
                // The client may reject a stray REP without ending its connection.
                let ends = |it: &Record| {
                    reject.answered != Answered::Reply
                        || it.peer.is_none_or(|peer| peer.id == reject.receiver)
                };
                (key.filter(|&key| self.table.get(key).is_some_and(ends)), State::TimeWait)
            }
            Message::DisconnectReply(reply) => {
                // The DREP may answer a DREQ for an earlier connection with the same comm ID.
                let ends =
                    |record: &Record| record.peer.is_some_and(|peer| peer.id == reply.receiver);
                if let Some(key) = key.filter(|&key| self.table.get(key).is_some_and(ends)) {
                    self.table.remove(key);
                }
                return Some(());
            }
            Message::SidrReply(reply) => {
                return self.lookups.find(now, owner, via, reply.request_id).map(drop);
            }
            Message::Rtu(_) => (key, State::Established),
            Message::DisconnectRequest(_) => (key, State::DisconnectSent),
            _ => return Some(()),
        };
        let Some(key) = key else { return Some(()) };
        let outputs = &mut self.outputs;
        self.table.change(key, |record| {
            let is_repeat = match &mad.message {
                // A resent REQ may have crossed its answer, so it must not reset the state.
                Message::Request(_) => true,
                Message::Reply(reply) => {
                    let qpn = if record.is_xrc { Qpn(reply.eecn) } else { reply.qpn };
                    record.ours.replace((reply.sender, qpn)).is_some()
                }
                Message::Rtu(_) if record.state == State::ReplyReceived => {
                    outputs.push_back(Output::Established(true, now.saturating_sub(record.since)));
                    false
                }
                Message::Rtu(_) => true,
                // The client rejects a stale REP, and keeps sending its REQ.
                Message::Reject(reject)
                    if reject.answered == Answered::Reply
                        && reject.reason == RejectReason::StaleConnection =>
                {
                    return (record.state, record.peer) = (State::RequestSent, None);
                }
                _ => record.state == next && next != State::TimeWait,
            };
            if is_repeat {
                record.retries = record.retries.saturating_add(1);
                outputs.push_back(Output::Resent);
            } else {
                (record.state, record.via, record.transaction_id) =
                    (next, *via, mad.transaction_id);
            }
        });
        Some(())
    }

    /// Answers as the peer would, so that the client's call fails at once.
    fn refuse(&mut self, owner: Slot, Transmit { via, mad }: Transmit, reason: RejectReason) {
        self.count_drop("refused");
        let reject = |sender, receiver, answered| {
            Message::Reject(Reject::new(sender, receiver, answered, reason))
        };
        let message = match &mad.message {
            Message::Request(request) => reject(CommId(0), request.sender, Answered::Request),
            Message::SidrRequest(request) => lookup_refusal(request, SidrStatus::Rejected),
            Message::Reply(reply) => {
                let asker = self.table.with_peer_id(&via, reply.receiver);
                if asker.is_some_and(|(_, record)| record.owner == owner) {
                    let message = reject(reply.sender, reply.receiver, Answered::Request);
                    self.send(via, (mad.class_version, mad.transaction_id), message);
                }
                reject(reply.receiver, reply.sender, Answered::Reply)
            }
            _ => return,
        };
        let bytes = CmMad { message, ..mad }.encode();
        self.outputs.push_back(Output::Deliver(owner, via, bytes, Err(reason)));
    }
}
