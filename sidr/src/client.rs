//! Our own lookups: each is sent until it is answered or has run out of tries.

use std::time::{Duration, Instant};

use ibcm_mad::Timeout;
use ibcm_mad::agent::{Choices, Dropped, Via};
use ibcm_mad::cm::{Message, SidrReply, SidrRequest};

use crate::outgoing::Outgoing;
use crate::{Event, LookupId, LookupParams, Lookups};

const MIN_INTERVAL: Duration = Duration::from_millis(1);
const MAX_INTERVAL: Timeout = Timeout::from_exponent(31);

impl Lookups {
    /// Starts a lookup.
    pub fn resolve(
        &mut self,
        now: Instant,
        via: Via,
        params: &LookupParams,
        choices: &mut dyn Choices,
    ) -> LookupId {
        let LookupParams { service_id, pkey, private_data, interval, resends } = *params;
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
        let lookup =
            Outgoing { via, transaction_id, request, interval, resends_left: resends, timer: None };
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
                self.remove_outgoing(id);
                self.events.push_back((id, Event::TimedOut));
            }
        }
    }

    pub(crate) fn on_reply(&mut self, via: Via, reply: SidrReply) -> Result<(), Dropped> {
        let &id = self.by_request_id.get(&reply.request_id).ok_or(Dropped::UnknownConnection)?;
        if !self.outgoing[&id].via.is_same_peer(&via) {
            return Err(Dropped::WrongSender);
        }
        self.remove_outgoing(id);
        self.events.push_back((id, Event::Answered(Box::new(reply))));
        Ok(())
    }

    fn send_request(&mut self, now: Instant, id: LookupId) {
        let lookup = self.outgoing.get_mut(&id).expect("the lookup is under way");
        self.timers.set(&mut lookup.timer, Some(now + lookup.interval), id);
        let Outgoing { via, transaction_id, .. } = *lookup;
        let message = Message::SidrRequest(lookup.request.clone());
        self.transmit(via, transaction_id, message);
    }

    pub(crate) fn remove_outgoing(&mut self, id: LookupId) -> Option<Outgoing> {
        let mut lookup = self.outgoing.remove(&id)?;
        self.by_request_id.remove(&lookup.request.request_id);
        self.timers.stop(&mut lookup.timer);
        Some(lookup)
    }
}
