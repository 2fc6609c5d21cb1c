//! Peers' lookups: each is raised once, however often it is sent.

use std::time::Instant;

use ibcm_mad::Qpn;
use ibcm_mad::agent::{Dropped, Origin, Via};
use ibcm_mad::cm::{AdditionalInfo, Ece, Message, SidrReply, SidrRequest, SidrStatus};

use crate::{LookupId, Lookups};

/// A request ID is unique only on the host that chose it.
pub(crate) type PeerName = (Origin, u32);

/// A peer's new lookup, of which nothing is kept unless it is admitted.
#[derive(Debug)]
#[must_use = "the peer asks again until it is admitted or refused"]
pub struct Incoming {
    pub(crate) via: Via,
    pub(crate) transaction_id: u64,
    pub(crate) request: SidrRequest,
}

impl Incoming {
    /// What it asks.
    pub fn request(&self) -> &SidrRequest {
        &self.request
    }

    pub(crate) fn name(&self) -> PeerName {
        (self.via.origin(), self.request.request_id)
    }

    /// The name alone does not tell, as Linux gives a finished lookup's request ID to the next.
    pub(crate) fn repeats(&self, earlier: &Self) -> bool {
        self.transaction_id == earlier.transaction_id && self.request == earlier.request
    }
}

/// What to tell a peer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    /// The outcome.
    pub status: SidrStatus,
    /// Where it should send.
    pub qpn: Qpn,
    /// The key that its datagrams must carry.
    pub qkey: u32,
    /// For whoever asked.
    pub private_data: [u8; 136],
}

impl Answer {
    pub(crate) fn bare(status: SidrStatus) -> Self {
        Self { status, qpn: Qpn(0), qkey: 0, private_data: [0; 136] }
    }
}

/// An answer that nobody awaits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the lookup awaits no answer: it has had one, or its peer has moved on")]
pub struct NotPending;

impl Lookups {
    /// Keeps a lookup until it is [answered](Self::answer) or [released](Self::release).
    pub fn admit(&mut self, incoming: Incoming) -> LookupId {
        let id = self.new_id();
        self.stop_answering(incoming.name());
        self.by_peer_name.insert(incoming.name(), id);
        self.admitted.insert(id, incoming);
        id
    }

    /// Turns a lookup away. That is not remembered, so a repeat is judged afresh.
    pub fn refuse(&mut self, _now: Instant, incoming: Incoming, status: SidrStatus) {
        self.reply(&incoming, &Answer::bare(status));
    }

    /// Answers an admitted lookup, and for a short while its repeats too.
    pub fn answer(
        &mut self,
        now: Instant,
        id: LookupId,
        answer: &Answer,
    ) -> Result<(), NotPending> {
        let incoming = self.admitted.remove(&id).ok_or(NotPending)?;
        self.by_peer_name.remove(&incoming.name());
        self.reply(&incoming, answer);
        self.answered.keep(now, incoming, answer.clone());
        Ok(())
    }

    pub(crate) fn on_request(
        &mut self,
        now: Instant,
        incoming: Incoming,
    ) -> Result<Option<Incoming>, Dropped> {
        let name = incoming.name();
        if self.by_peer_name.get(&name).is_some_and(|id| incoming.repeats(&self.admitted[id])) {
            return Err(Dropped::Duplicate);
        }
        if let Some(answer) = self.answered.recall(now, &incoming) {
            self.reply(&incoming, &answer);
            return Ok(None);
        }
        // The peer would take an answer to its earlier lookup of this name for one to this.
        self.stop_answering(name);
        Ok(Some(incoming))
    }

    fn stop_answering(&mut self, name: PeerName) {
        if let Some(id) = self.by_peer_name.remove(&name) {
            self.admitted.remove(&id);
        }
    }

    fn reply(&mut self, to: &Incoming, answer: &Answer) {
        let Answer { status, qpn, qkey, private_data } = *answer;
        let SidrRequest { request_id, service_id, .. } = to.request;
        let (ece, info) = (Ece::default(), AdditionalInfo::EMPTY);
        let reply =
            SidrReply { request_id, status, ece, qpn, service_id, qkey, info, private_data };
        self.transmit(to.via, to.transaction_id, Message::SidrReply(reply));
    }
}
