//! Ends the connections of a client that has died, and runs the router's timers.
//!
//! The choice of REJ, DREQ or DREP for each state follows Linux's `cm_destroy_id`. Unlike Linux,
//! the router also sends a DREQ after the REJ once a REP has passed, and it resends each DREQ until
//! the peer answers or the retries run out.

use std::time::Duration;

use ibcm_cm_core::State;
use ibcm_mad::cm::{
    AdditionalInfo, Answered, DisconnectRequest, Message, Reject, RejectReason, Rtu,
};
use ibcm_mad::{CommId, Timeout};

use super::{Output, RecordKey, Router};
use crate::Slot;

/// The shortest and the longest pause between DREQs. The pause may come from the peer's REQ, and a
/// peer must not be able to make us flood it or hold the slot for hours.
const INTERVALS: [Duration; 2] = [Duration::from_millis(10), Timeout::from_exponent(20).duration()];

impl Router {
    /// Starts to end each connection of a client that has died.
    pub fn clean_up(&mut self, now: Duration, owner: Slot) {
        for key in self.table.keys_of(owner) {
            self.clean_up_record(now, key);
        }
    }

    /// Empties a dead client's slot for a new client. Each peer that has yet to answer gets a last
    /// DREQ.
    pub fn give_up_cleanup(&mut self, owner: Slot) {
        self.lookups.forget(owner);
        for key in self.table.keys_of(owner) {
            self.request_disconnect(Duration::ZERO, key, 0);
            self.table.remove(key);
        }
    }

    /// When [`handle_timer`](Self::handle_timer) next has work.
    pub fn next_deadline(&self) -> Option<Duration> {
        ibcm_sys::earlier(self.cleanup.first().map(|it| it.0), self.mras.front().map(|it| it.0))
    }

    /// Sends the MRAs that are due, and handles at most one DREQ timer. Returns whether a DREQ
    /// timer was due, in which case the caller should call again.
    pub fn handle_timer(&mut self, now: Duration) -> bool {
        self.send_due_mras(now);
        let due = self.cleanup.first().copied().filter(|&(due, ..)| due <= now);
        let Some((_, key, sends_left)) = due else { return false };
        self.cleanup.pop_first();
        if sends_left == 0 {
            self.table.remove(key);
        } else if self.table.get(key).is_some() {
            self.outputs.push_back(Output::Resent);
            self.table.change(key, |record| record.retries = record.retries.saturating_add(1));
            self.request_disconnect(now, key, sends_left - 1);
        }
        true
    }

    fn clean_up_record(&mut self, now: Duration, key: RecordKey) {
        let Some(record) = self.table.get(key).cloned() else { return };
        let ours = record.ours.map_or(CommId(0), |(id, _)| id);
        let theirs = record.peer.map_or(CommId(0), |peer| peer.id);
        let refusal = |answered| Reject::new(ours, theirs, answered, RejectReason::Consumer);
        // After a REP the peer may be established whatever we saw. A REJ is never resent, so a DREQ
        // follows it.
        let (first, disconnects) = match record.state {
            State::RequestSent => {
                let info = AdditionalInfo::new(&record.node_guid.0.to_be_bytes());
                let (info, reason) = (info.expect("a GUID fits"), RejectReason::Timeout);
                (Some(Message::Reject(Reject { info, reason, ..refusal(Answered::Other) })), false)
            }
            State::RequestReceived => (Some(Message::Reject(refusal(Answered::Request))), false),
            State::ReplySent => (Some(Message::Reject(refusal(Answered::Other))), true),
            State::ReplyReceived => (Some(Message::Reject(refusal(Answered::Reply))), true),
            // Other processes may go on using an XRC target.
            State::Established if record.is_xrc && !record.active => (None, false),
            State::Established | State::DisconnectSent => (None, true),
            State::DisconnectReceived => {
                (Some(Message::DisconnectReply(Rtu::new(ours, theirs))), false)
            }
            State::TimeWait | State::Idle => (None, false),
        };
        if let Some(first) = first {
            self.send(record.via, (record.class_version, record.transaction_id), first);
        }
        if disconnects {
            self.table.change(key, |record| record.state = State::DisconnectSent);
            self.request_disconnect(now, key, record.max_cm_retries);
        } else {
            self.table.remove(key);
        }
    }

    fn request_disconnect(&mut self, now: Duration, key: RecordKey, sends_left: u8) {
        let Some(record) = self.table.get(key) else { return };
        let Some(((sender, _), peer)) = record.ours.zip(record.peer) else {
            return self.table.remove(key);
        };
        let (receiver, receiver_qpn) = (peer.id, peer.qpn);
        let request = DisconnectRequest { sender, receiver, receiver_qpn, private_data: [0; 220] };
        let due = now + record.cm_timeout.duration().clamp(INTERVALS[0], INTERVALS[1]);
        self.cleanup.insert((due, key, sends_left));
        self.send(
            record.via,
            (record.class_version, sender.0.into()),
            Message::DisconnectRequest(request),
        );
    }
}
