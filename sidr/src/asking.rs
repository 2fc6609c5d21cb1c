//! Our own lookups: each is sent until it is answered or has run out of tries.

use std::time::{Duration, Instant};

use ibcm_mad::agent::{Choices, Dropped, Via};
use ibcm_mad::cm::{Message, SidrReply, SidrRequest};
use ibcm_mad::{Pkey, ServiceId, Timeout};

use crate::{LookupId, Lookups};

const SHORTEST_INTERVAL: Duration = Duration::from_millis(1);
const LONGEST_INTERVAL: Timeout = Timeout::from_exponent(31);

/// What to ask, and how patiently.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Question {
    /// The service.
    pub service_id: ServiceId,
    /// The partition.
    pub pkey: Pkey,
    /// For the service's owner.
    pub private_data: [u8; 216],
    /// How long to await an answer to each try; held within 1 ms and about 2.4 hours.
    pub interval: Duration,
    /// How many tries may follow the first.
    pub resends: u8,
}

/// How a lookup of ours ended. Each that is not cancelled has exactly one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// The peer replied, with any status.
    Answered(Box<SidrReply>),
    /// No try had a reply.
    TimedOut,
}

pub(crate) struct Asked {
    via: Via,
    transaction_id: u64,
    request: SidrRequest,
    interval: Duration,
    resends_left: u8,
    deadline: Instant,
}

impl Lookups {
    /// Starts a lookup.
    pub fn ask(
        &mut self,
        now: Instant,
        via: Via,
        question: &Question,
        choices: &mut dyn Choices,
    ) -> LookupId {
        let Question { service_id, pkey, private_data, interval, resends } = *question;
        let request_id = loop {
            let candidate = choices.comm_id().0;
            if candidate != 0 && !self.by_request_id.contains_key(&candidate) {
                break candidate;
            }
        };
        let request = SidrRequest { request_id, pkey, service_id, private_data };
        let transaction_id = choices.transaction_id().into();
        let interval =
            choices.jitter(interval.clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL.duration()));
        let id = self.new_id();
        let deadline = now + interval;
        self.try_once(
            id,
            Asked { via, transaction_id, request, interval, resends_left: resends, deadline },
        );
        id
    }

    /// When [`handle_timers`](Self::handle_timers) next has work.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    /// Fires the timers that are due. Feed in waiting MADs first: they may be the answers.
    pub fn handle_timers(&mut self, now: Instant) {
        while let Some(&(_, id)) = self.deadlines.first().filter(|(deadline, _)| *deadline <= now) {
            let asked = self.stop_asking(id).expect("each deadline has its lookup");
            if let Some(resends_left) = asked.resends_left.checked_sub(1) {
                self.counters.resent += 1;
                self.try_once(id, Asked { resends_left, deadline: now + asked.interval, ..asked });
            } else {
                self.events.push_back((id, Event::TimedOut));
            }
        }
    }

    pub(crate) fn on_reply(&mut self, via: Via, reply: SidrReply) -> Result<(), Dropped> {
        let &id = self.by_request_id.get(&reply.request_id).ok_or(Dropped::UnknownConnection)?;
        if !self.asked[&id].via.hears(&via) {
            return Err(Dropped::WrongSender);
        }
        self.stop_asking(id);
        self.events.push_back((id, Event::Answered(Box::new(reply))));
        Ok(())
    }

    fn try_once(&mut self, id: LookupId, asked: Asked) {
        self.transmit(asked.via, asked.transaction_id, Message::SidrRequest(asked.request.clone()));
        self.by_request_id.insert(asked.request.request_id, id);
        self.deadlines.insert((asked.deadline, id));
        self.asked.insert(id, asked);
    }

    pub(crate) fn stop_asking(&mut self, id: LookupId) -> Option<Asked> {
        let asked = self.asked.remove(&id)?;
        self.by_request_id.remove(&asked.request.request_id);
        self.deadlines.remove(&(asked.deadline, id));
        Some(asked)
    }
}
