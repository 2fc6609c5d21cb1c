//! Our own lookups: each SIDR_REQ is resent until it is answered or has run out of tries.
//!
//! `Lookups::receive` passes each SIDR_REP here. If the peer's kernel has no such service, a lookup
//! may ask again in our own class version.

use std::time::{Duration, Instant};

use ibcm_mad::Timeout;
use ibcm_mad::agent::{Choices, Dropped, Versions, Via};
use ibcm_mad::cm::{BESIDE_KERNEL_VERSION, CmMad, Message, SidrReply, SidrRequest, SidrStatus};

use crate::outgoing::Outgoing;
use crate::{Event, LookupId, LookupParams, Lookups};

const MIN_INTERVAL: Duration = Duration::from_millis(1);
const MAX_INTERVAL: Timeout = Timeout::from_exponent(31);
/// The interval and the resends of a lookup in our own class version, 2 s in all. It must be short,
/// as Linux never answers that version, yet allow for a slow service, as SIDR has no MRA.
const SECOND_VERSION_RESENDS: (Duration, u8) = (Duration::from_millis(250), 7);

impl Lookups {
    /// Starts a lookup.
    pub fn resolve(
        &mut self,
        now: Instant,
        via: Via,
        params: &LookupParams,
        choices: &mut dyn Choices,
    ) -> LookupId {
        let LookupParams { service_id, pkey, private_data, interval, resends, versions } = *params;
        let request_id = loop {
            let candidate = choices.comm_id().0;
            if candidate != 0 && !self.by_request_id.contains_key(&candidate) {
                break candidate;
            }
        };
        let request = SidrRequest { request_id, pkey, service_id, private_data };
        let transaction_id = choices.transaction_id().into();
        let interval = choices.jitter(interval.clamp(MIN_INTERVAL, MAX_INTERVAL.duration()));
        let id = self.new_id();
        self.by_request_id.insert(request_id, id);
        let lookup = Outgoing {
            via,
            class_version: versions.first(),
            has_second_version: versions == Versions::Both,
            first_refusal: None,
            transaction_id,
            request,
            interval,
            resends_left: resends,
            timer: None,
        };
        self.outgoing.insert(id, lookup);
        self.send_request(now, id);
        id
    }

    /// When [`handle_timers`](Self::handle_timers) next has work.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.timers.first().map(|(deadline, _)| deadline)
    }

    /// Fires the timers that are due. Feed in waiting MADs first: they may be the answers.
    pub fn handle_timers(&mut self, now: Instant) {
        while let Some(id) = self.timers.due(now) {
            let lookup = self.outgoing.get_mut(&id).expect("each timer has its lookup");
            if lookup.resends_left > 0 {
                lookup.resends_left -= 1;
                self.counters.resent += 1;
                self.send_request(now, id);
            } else {
                let refusal = self.remove_outgoing(id).and_then(|lookup| lookup.first_refusal);
                self.events.push_back((id, refusal.map_or(Event::TimedOut, Event::Answered)));
            }
        }
    }

    /// Handles a SIDR_REP, which is matched by its request ID (Linux: `cm_sidr_rep_handler`). We
    /// also check its sender and its class version.
    pub(crate) fn on_reply(
        &mut self,
        now: Instant,
        (via, class_version): (Via, u8),
        reply: SidrReply,
    ) -> Result<(), Dropped> {
        let &id = self.by_request_id.get(&reply.request_id).ok_or(Dropped::UnknownConnection)?;
        let lookup = self.outgoing.get_mut(&id).expect("each request ID has its lookup");
        if !lookup.via.is_same_peer(&via) {
            return Err(Dropped::WrongSender);
        }
        if lookup.class_version != class_version {
            return Err(Dropped::Unexpected);
        }
        if reply.status == SidrStatus::Unsupported && std::mem::take(&mut lookup.has_second_version)
        {
            (lookup.class_version, lookup.first_refusal) =
                (BESIDE_KERNEL_VERSION, Some(Box::new(reply)));
            (lookup.interval, lookup.resends_left) = SECOND_VERSION_RESENDS;
            self.send_request(now, id);
            return Ok(());
        }
        let refusal = self.remove_outgoing(id).and_then(|lookup| lookup.first_refusal);
        let refusal = refusal.filter(|_| reply.status == SidrStatus::UnsupportedVersion);
        self.events.push_back((id, Event::Answered(refusal.unwrap_or_else(|| Box::new(reply)))));
        Ok(())
    }

    fn send_request(&mut self, now: Instant, id: LookupId) {
        let lookup = self.outgoing.get_mut(&id).expect("the lookup is under way");
        self.timers.set(&mut lookup.timer, Some(now + lookup.interval), id);
        let Outgoing { via, class_version, transaction_id, .. } = *lookup;
        let message = Message::SidrRequest(lookup.request.clone());
        self.transmit(via, CmMad { class_version, transaction_id, message });
    }

    pub(crate) fn remove_outgoing(&mut self, id: LookupId) -> Option<Outgoing> {
        let mut lookup = self.outgoing.remove(&id)?;
        self.by_request_id.remove(&lookup.request.request_id);
        self.timers.stop(&mut lookup.timer);
        Some(lookup)
    }
}
