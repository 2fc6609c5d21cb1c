//! Subscriptions to traps 64 and 65 (a port came up or went down), and the Reports that they bring.
//!
//! The first path query subscribes. A Report drops the cached paths to its port, and is passed on
//! as an event.

use std::time::{Duration, Instant};

use ibcm_mad::Gid;
use ibcm_mad::port::MadAddress;
use ibcm_mad::sa::{Records, SaMad, Status, Trap};

use crate::query::QueryId;
use crate::requests::{QueryKind, subscription};
use crate::{Event, SaClient};

const TRAPS: [Trap; 2] = [Trap::PortUp, Trap::PortDown];
const MAX_EVENTS: usize = 1024;

/// How long a subscription is resent before it is left to the next path query.
const SUBSCRIBE_TIMEOUT: Duration = Duration::from_secs(30);

/// An SM that restarts at the same LID forgets our subscriptions, and we cannot tell. So a path
/// query that comes this much later subscribes again.
const RESUBSCRIBE_AFTER: Duration = Duration::from_secs(600);

impl<W> SaClient<W> {
    pub(crate) fn keep_subscribed(&mut self, now: Instant) {
        if self.wants_notices && self.sa.is_some() && self.resubscribe_at.is_none_or(|at| at <= now)
        {
            self.resubscribe_at = Some(now + RESUBSCRIBE_AFTER);
            for trap in TRAPS {
                self.add_waiter(now, QueryKind::Subscription(trap), now + SUBSCRIBE_TIMEOUT, None);
            }
        }
    }

    /// The subscriptions that are in flight.
    pub(crate) fn pending_subscriptions(&self) -> impl Iterator<Item = QueryId> + use<W> {
        let query = |trap| self.shared.get(&QueryKind::Subscription(trap)).copied();
        TRAPS.map(query).into_iter().flatten()
    }

    pub(crate) fn abandon_subscriptions(&mut self) {
        self.resubscribe_at = None;
        for id in self.pending_subscriptions() {
            self.remove(id);
        }
    }

    /// Ends even the subscriptions that were never confirmed, since only the answer may have been
    /// lost.
    pub(crate) fn unsubscribe(&mut self) {
        self.wants_notices = false;
        if let (Some(_), Some(sa)) = (self.resubscribe_at.take(), self.redirect.or(self.sa)) {
            for trap in TRAPS {
                let transaction_id = self.unused_tag().transaction_id(0);
                self.transmit(sa, SaMad { transaction_id, ..subscription(trap, false) }.encode());
            }
        }
    }

    /// Answers a Report and queues its notice. It gives `None` if this is no notice from the SA.
    pub(crate) fn on_report(&mut self, sender: &MadAddress, report: &SaMad) -> Option<()> {
        let Records::Notices(notices) = &report.records else { return None };
        let notice = *notices.first().filter(|_| self.is_sa(sender))?;
        self.counters.reports += 1;
        self.transmit(*sender, report.response(Status::Success, notice).encode());
        if let Some(port) = notice.gid().filter(|_| TRAPS.contains(&notice.trap)) {
            self.invalidate_paths_to(port);
        }
        if self.events.len() < MAX_EVENTS {
            self.events.push_back(Event::Notice(notice));
        } else {
            self.counters.lost_events += 1;
        }
        Some(())
    }

    fn invalidate_paths_to(&mut self, port: Gid) {
        self.cache.invalidate(port, |_| true);
        for transaction in self.transactions.values() {
            self.queries.entry(transaction.query).and_modify(|query| {
                query.is_stale |=
                    matches!(query.kind, QueryKind::Paths(key) if key.destination == port);
            });
        }
    }
}
