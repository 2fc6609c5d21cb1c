//! The lookups of peers. The caller sees each once, however often it is sent.
//!
//! A repeat is dropped while its lookup awaits an answer, as in Linux's `cm_sidr_req_handler`.
//! Unlike Linux, we also keep an answer for a while, and send it again for a later repeat.

use std::time::{Duration, Instant};

use ibcm_mad::agent::Dropped;
use ibcm_mad::cm::{AdditionalInfo, CmMad, Ece, Message, SidrReply, SidrRequest, SidrStatus};

use crate::incoming::PeerKey;
use crate::{Answer, Incoming, LookupId, Lookups, NotPending};

/// How long an answer is kept, which covers two of Linux's resends. If it were longer, a new lookup
/// that looks the same could get a stale answer.
const ANSWER_LIFETIME: Duration = Duration::from_secs(10);

impl Lookups {
    /// Keeps a lookup until it is [answered](Self::answer) or [released](Self::release).
    pub fn admit(&mut self, incoming: Incoming) -> LookupId {
        let id = self.new_id();
        self.remove_admitted(incoming.key());
        self.by_peer_key.insert(incoming.key(), id);
        self.admitted.insert(id, incoming);
        id
    }

    /// Turns a lookup away. That is not remembered, so a repeat is judged afresh.
    pub fn refuse(&mut self, _now: Instant, incoming: Incoming, status: SidrStatus) {
        self.reply(&incoming, &Answer::with_status(status));
    }

    /// Answers an admitted lookup, and for a short while its repeats too.
    pub fn answer(
        &mut self,
        now: Instant,
        id: LookupId,
        answer: &Answer,
    ) -> Result<(), NotPending> {
        let incoming = self.admitted.remove(&id).ok_or(NotPending)?;
        self.by_peer_key.remove(&incoming.key());
        self.reply(&incoming, answer);
        self.answered.insert(incoming.key(), (incoming, answer.clone()), now + ANSWER_LIFETIME);
        Ok(())
    }

    pub(crate) fn on_request(
        &mut self,
        now: Instant,
        incoming: Incoming,
    ) -> Result<Option<Incoming>, Dropped> {
        let key = incoming.key();
        if self.by_peer_key.get(&key).is_some_and(|id| incoming.repeats(&self.admitted[id])) {
            return Err(Dropped::Duplicate);
        }
        if let Some((earlier, answer)) = self.answered.peek(now, &key)
            && incoming.repeats(earlier)
        {
            self.reply(&incoming, &answer.clone());
            return Ok(None);
        }
        // The peer has reused the request ID. It would take an answer to its earlier lookup for an
        // answer to this one, so the earlier one is dropped.
        self.remove_admitted(key);
        Ok(Some(incoming))
    }

    fn remove_admitted(&mut self, key: PeerKey) {
        if let Some(id) = self.by_peer_key.remove(&key) {
            self.admitted.remove(&id);
        }
    }

    fn reply(&mut self, to: &Incoming, answer: &Answer) {
        let Answer { status, qpn, qkey, private_data } = *answer;
        let SidrRequest { request_id, service_id, .. } = to.request;
        let (ece, info) = (Ece::default(), AdditionalInfo::EMPTY);
        let reply =
            SidrReply { request_id, status, ece, qpn, service_id, qkey, info, private_data };
        let Incoming { via, class_version, transaction_id, .. } = *to;
        self.transmit(
            via,
            CmMad { class_version, transaction_id, message: Message::SidrReply(reply) },
        );
    }
}
