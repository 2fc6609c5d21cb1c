//! The router's rules for the two CM class versions: the standard one, and ibcm's own, which works
//! beside ib_cm. It sends MRAs for delayed requests, and knows each connection's version.

use std::time::Duration;

use ibcm_cm_core::{SERVICE_TIMEOUT, State, Transmit, Via};
use ibcm_mad::CommId;
use ibcm_mad::cm::{CLASS_VERSION, CmMad, Message, Mra};

use super::{Output, Record, Router};
use crate::Slot;

impl Router {
    /// Sends an MRA for a request that is held or dropped, if its sender needs one to keep trying.
    pub fn acknowledge(&mut self, via: Via, request: &CmMad) {
        self.outputs
            .extend(request.mra_if_delayed().map(|mad| Output::Send(Transmit { via, mad })));
    }

    /// Sends an MRA for each due REQ that has no answer yet. The router does this because the
    /// client may be stopped, or of a release that sends none.
    pub(super) fn send_due_mras(&mut self, now: Duration) {
        while let Some(&(_, key)) = self.mras.front().filter(|(due, _)| *due <= now) {
            self.mras.pop_front();
            if let Some(record) =
                self.table.get(key).filter(|it| it.state == State::RequestReceived)
                && let Some(peer) = record.peer
            {
                let mra = Message::Mra(Mra::of_request(peer.id, SERVICE_TIMEOUT));
                self.send(record.via, (record.class_version, record.transaction_id), mra);
            }
        }
    }

    /// The class version of the connection or lookup that a client's message belongs to.
    pub fn version_for(
        &self,
        now: Duration,
        owner: Slot,
        via: &Via,
        message: &Message,
    ) -> Option<u8> {
        if let Message::SidrReply(reply) = message {
            return self.lookups.find(now, owner, via, reply.request_id);
        }
        let [ours, theirs] = message.comm_ids();
        let by_ours = ours.and_then(|id| self.table.with_our_id(id));
        Some(by_ours.or_else(|| self.table.with_peer_id(via, theirs?))?.1.class_version)
    }

    /// Has a client end a connection whose DREQ or REJ it may have missed. If ib_cm has answered a
    /// DREQ, the peer never sends it again.
    pub fn end(&mut self, id: CommId) {
        let is_open = |it: &Record| matches!(it.state, State::ReplyReceived | State::Established);
        if let Some((key, record)) = self.table.with_our_id(id).filter(|(_, it)| is_open(it)) {
            self.outputs.push_back(Output::Stale(record.owner, id));
            self.table.change(key, |record| record.state = State::DisconnectSent);
        }
    }

    /// Whether a comm ID is that of a connection in the standard class version.
    pub fn has_standard_connection(&self, id: Option<CommId>) -> bool {
        id.and_then(|id| self.table.with_our_id(id))
            .is_some_and(|(_, it)| it.class_version == CLASS_VERSION)
    }
}
