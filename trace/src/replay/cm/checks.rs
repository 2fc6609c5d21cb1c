//! Checks what an endpoint's own MADs do not show: its state, its timer and its queue pair's
//! attributes.
//!
//! The expected values come from the trace alone, never from the code under test.

use std::fmt::Debug;

use ibcm_cm_core::State;
use ibcm_mad::cm::{Answered, Message, Reply, Request, Transport};
use ibcm_mad::{QpAttributes, QpState, Qpn, Timeout};

use super::handshake::CmFrame;
use super::side::Side;
use crate::replay::report::Outcome;

/// The longest that a peer can make us wait for one answer.
const MAX_WAIT: Timeout = Timeout::from_exponent(24);

/// The listener's queue pair, which XRC puts into another field.
pub(super) fn queue_pair_of(request: &Request, reply: &Reply) -> Qpn {
    if request.transport == Transport::ExtendedReliable { Qpn(reply.eecn) } else { reply.qpn }
}

fn check<T: PartialEq + Debug>(frame: &CmFrame, name: &str, trace: T, ours: Option<T>) -> Outcome {
    let field = format!("queue_pair.{name}");
    match ours {
        Some(ours) => frame.location().same(&field, &trace, &ours),
        None => Err(frame.location().differs(&field, format_args!("{trace:?}"), "none")),
    }
}

/// Checks attributes of an RC queue pair. On UC and XRC, those that the queue pair lacks are
/// skipped.
fn check_reliable(frame: &CmFrame, request: &Request, all: &[(&str, u8, Option<u8>)]) -> Outcome {
    let is_rc = request.transport == Transport::ReliableConnected;
    let mut present = all.iter().filter(|(_, _, ours)| is_rc || ours.is_some());
    present.try_for_each(|&(name, trace, ours)| check(frame, name, trace, ours))
}

impl Side<'_> {
    /// Checks that a message that has arrived in state `before` had its effect.
    pub fn check_effect(&self, frame: &CmFrame, before: State) -> Outcome {
        use State::*;
        let Some(handshake) = self.handshake else { return Ok(()) };
        let due: &[State] = match (&frame.mad.message, before) {
            (Message::Reply(_), RequestSent) => &[ReplyReceived],
            (Message::Rtu(_), ReplySent) => &[Established],
            (Message::Reject(_), RequestSent | ReplySent) => &[Idle, TimeWait],
            (Message::DisconnectRequest(_), ReplySent | Established | DisconnectSent) => {
                &[DisconnectReceived]
            }
            (Message::DisconnectReply(_), DisconnectSent) => &[TimeWait],
            (Message::Mra(mra), RequestSent) if mra.answered == Answered::Request => {
                return self.check_mra_timeout(frame, mra.service_timeout);
            }
            (Message::Mra(mra), ReplySent) if mra.answered == Answered::Reply => {
                return self.check_mra_timeout(frame, mra.service_timeout);
            }
            _ => return Ok(()),
        };
        if !due.contains(&self.state()) {
            return frame.location().same("receiver_state", &due[0], &self.state());
        }
        match &frame.mad.message {
            Message::Reply(reply) => self.check_queue_pair(frame, handshake.request, reply),
            _ => Ok(()),
        }
    }

    fn check_mra_timeout(&self, frame: &CmFrame, asked: Timeout) -> Outcome {
        let asked = asked.min(MAX_WAIT).duration();
        let wait = self.cm.next_deadline().map(|at| at - self.now).unwrap_or_default();
        if wait >= asked {
            return Ok(());
        }
        let (trace, ours) = (format!("{asked:.1?}"), format!("a resend after {wait:.1?}"));
        Err(frame.location().differs("service_timeout", trace, ours))
    }

    fn attributes(&self) -> [QpAttributes; 2] {
        [QpState::ReadyToReceive, QpState::ReadyToSend]
            .map(|state| self.cm.qp_attributes(self.id, state).unwrap_or_default())
    }

    /// Checks the read depths that a listener starts with. Until its application changes them, they
    /// are the REQ's, swapped, as in Linux's `cm_req_handler`.
    pub fn check_offered_depths(&self, frame: &CmFrame, request: &Request) -> Outcome {
        let [receiving, sending] = self.attributes();
        let depths = [
            ("responder_resources", request.initiator_depth, receiving.responder_resources),
            ("initiator_depth", request.responder_resources, sending.initiator_depth),
        ];
        check_reliable(frame, request, &depths)
    }

    pub fn check_queue_pair(&self, frame: &CmFrame, request: &Request, reply: &Reply) -> Outcome {
        let [receiving, sending] = self.attributes();
        let requester = (request.qpn, request.starting_psn, request.rnr_retry_count);
        let listener = (queue_pair_of(request, reply), reply.starting_psn, reply.rnr_retry_count);
        let ((_, own_psn, _), (peer_qpn, peer_psn, rnr_retry_count)) =
            if self.active { (requester, listener) } else { (listener, requester) };
        let (served, issued) = match self.active {
            true => (reply.initiator_depth, reply.responder_resources),
            false => (reply.responder_resources, reply.initiator_depth),
        };
        check(frame, "peer_qpn", peer_qpn, receiving.peer_qpn)?;
        // The starting PSN that an end announces is the one that it receives with, as in Linux's
        // `ib_send_cm_req` and `ib_send_cm_rep`.
        check(frame, "receive_psn", own_psn, receiving.receive_psn)?;
        check(frame, "send_psn", peer_psn, sending.send_psn)?;
        check(frame, "mtu", request.mtu, receiving.mtu)?;
        let counts = [
            ("responder_resources", served, receiving.responder_resources),
            ("initiator_depth", issued, sending.initiator_depth),
            ("retry_count", request.retry_count, sending.retry_count),
            ("rnr_retry_count", rnr_retry_count, sending.rnr_retry_count),
        ];
        check_reliable(frame, request, &counts)
    }
}
