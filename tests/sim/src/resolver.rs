//! A host's real SIDR state machine, and a model of the application that uses it.
//!
//! It checks that each lookup ends once, and with the right answer. Only the simulation uses it.

use std::collections::BTreeMap;
use std::iter::from_fn;
use std::time::Instant;

use ibcm_cm_core::Choices;
use ibcm_mad::cm::{CmMad, SidrStatus};
use ibcm_mad::{Pkey, Qpn, ServiceId, Timeout};
use ibcm_sidr::{Answer, Event, LookupId, LookupParams, Lookups};

use crate::check::Checked;
use crate::fabric::{self, Packet};

pub struct Resolver {
    number: u8,
    pub lookups: Lookups,
    /// Our lookups that have not ended, each with the right answer.
    asked: BTreeMap<LookupId, Answer>,
    /// Peers' lookups that the application has yet to answer.
    admitted: BTreeMap<LookupId, ServiceId>,
}

/// The right answer to a lookup. It differs for each host and service, so that a check notices an
/// answer that belongs to another lookup.
fn answer_of(host: u8, service: ServiceId) -> Answer {
    let (qpn, qkey) = (Qpn(0x100 + u32::from(host)), service.0 as u32);
    Answer { status: SidrStatus::Success, qpn, qkey, private_data: [0; 136] }
}

impl Resolver {
    pub fn boot(number: u8) -> Self {
        let (asked, admitted) = Default::default();
        Self { number, lookups: Lookups::default(), asked, admitted }
    }

    pub fn ask(
        &mut self,
        now: Instant,
        (to, service_id): (u8, ServiceId),
        resends: u8,
        choices: &mut dyn Choices,
    ) -> LookupId {
        let interval = Timeout::from_exponent(20).duration();
        let params = LookupParams {
            versions: Default::default(),
            service_id,
            pkey: Pkey::DEFAULT,
            private_data: [0; 216],
            interval,
            resends,
        };
        let id = self.lookups.resolve(now, fabric::via(to), &params, choices);
        self.asked.insert(id, answer_of(to, service_id));
        id
    }

    /// Delivers a SIDR packet. Returns the lookup's ID if it is a new one for the application to
    /// answer.
    pub fn deliver(&mut self, now: Instant, packet: &Packet) -> Checked<Option<LookupId>> {
        let mad = CmMad::parse(&packet.bytes).map_err(|error| format!("answers: {error}"))?;
        Ok(self.lookups.receive(now, fabric::via(packet.from), mad).map(|incoming| {
            let service = incoming.request().service_id;
            let id = self.lookups.admit(incoming);
            self.admitted.insert(id, service);
            id
        }))
    }

    /// Answers a peer's lookup, or cancels one of ours.
    pub fn finish_lookup(&mut self, now: Instant, id: LookupId) -> Checked {
        if let Some(service) = self.admitted.remove(&id) {
            let answered = self.lookups.answer(now, id, &answer_of(self.number, service));
            answered.map_err(|error| format!("one ending: {error}"))?;
        } else if self.asked.remove(&id).is_some() {
            self.lookups.release(now, id);
        }
        Ok(())
    }

    /// Gives the packets to send, and how many of our lookups were answered.
    pub fn collect(&mut self) -> Checked<(Vec<Packet>, u64)> {
        let mut answered = 0;
        while let Some((id, event)) = self.lookups.poll_event() {
            let right = (self.asked.remove(&id))
                .ok_or_else(|| format!("one ending: {event:?} came for a lookup that is over"))?;
            if let Event::Answered(reply) = event {
                ensure!(
                    (reply.status, reply.qpn, reply.qkey) == (right.status, right.qpn, right.qkey),
                    "agreement: a lookup got another's answer"
                );
                answered += 1;
            }
        }
        let sent = from_fn(|| self.lookups.poll_transmit());
        Ok((sent.map(|sent| Packet::new(self.number, sent, None)).collect(), answered))
    }

    /// Checks that all of our lookups have ended. It is called once the network is quiet.
    pub fn check_ended(&self) -> Checked {
        ensure!(self.asked.is_empty(), "one ending: a lookup never ended");
        Ok(())
    }
}
