//! Subscriptions, and the Reports that they bring.

use std::time::{Duration, Instant};

use ibcm_mad::Gid;
use ibcm_mad::port::MadAddress;
use ibcm_mad::sa::{Notice, Records, SaMad, Status, Trap};

use crate::SaClient;
use crate::queries::QueryId;
use crate::question::{Question, subscription};

const TRAPS: [Trap; 2] = [Trap::PortUp, Trap::PortDown];
const MAX_EVENTS: usize = 1024;

/// How long a subscription is resent before it is left to the next path query.
const PATIENCE: Duration = Duration::from_secs(30);

/// An SM that restarts at the same LID forgets us unseen, so a query this much later subscribes again.
const RENEWAL: Duration = Duration::from_secs(600);

/// Something that happened in the subnet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The subnet manager or our LID is another, or the port is back. Memberships of multicast
    /// groups may be gone. Unread ones merge, and none is lost.
    SmChanged,
    /// The SA has reported this, perhaps not for the first time.
    Notice(Notice),
}

impl<W> SaClient<W> {
    pub(crate) fn keep_subscribed(&mut self, now: Instant) {
        if self.wants_notices && self.sa.is_some() && self.resubscribe_at.is_none_or(|at| at <= now)
        {
            self.resubscribe_at = Some(now + RENEWAL);
            for trap in TRAPS {
                self.ask(now, Question::Subscription(trap), now + PATIENCE, None);
            }
        }
    }

    /// The subscriptions that are in flight.
    pub(crate) fn subscribing(&self) -> impl Iterator<Item = QueryId> + use<W> {
        let query = |trap| self.shared.get(&Question::Subscription(trap)).copied();
        TRAPS.map(query).into_iter().flatten()
    }

    pub(crate) fn abandon_subscriptions(&mut self) {
        self.resubscribe_at = None;
        for id in self.subscribing() {
            self.remove(id);
        }
    }

    /// Even those that were never confirmed, since only the answer may have been lost.
    pub(crate) fn unsubscribe(&mut self) {
        self.wants_notices = false;
        if let (Some(_), Some(sa)) = (self.resubscribe_at.take(), self.redirect.or(self.sa)) {
            for trap in TRAPS {
                let transaction_id = self.fresh_tag().transaction_id(0);
                self.transmit(sa, SaMad { transaction_id, ..subscription(trap, false) }.encode());
            }
        }
    }

    /// `None` if it is no notice from the SA.
    pub(crate) fn take_report(&mut self, sender: &MadAddress, report: &SaMad) -> Option<()> {
        let Records::Notices(notices) = &report.records else { return None };
        let notice = *notices.first().filter(|_| self.is_sa(sender))?;
        self.counters.reports += 1;
        self.transmit(*sender, report.response(Status::Success, notice).encode());
        if let Some(port) = notice.gid().filter(|_| TRAPS.contains(&notice.trap)) {
            self.distrust_paths_to(port);
        }
        if self.events.len() < MAX_EVENTS {
            self.events.push_back(Event::Notice(notice));
        } else {
            self.counters.lost_events += 1;
        }
        Some(())
    }

    fn distrust_paths_to(&mut self, port: Gid) {
        self.cache.forget(port, |_| true);
        for flight in self.flights.values() {
            self.queries.entry(flight.query).and_modify(|query| {
                query.overtaken |=
                    matches!(query.question, Question::Paths(key) if key.destination == port);
            });
        }
    }
}
