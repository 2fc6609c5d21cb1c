//! What callers ask, and what they get.

use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use ibcm_mad::sa::{MemberMask, MemberRecord, PathRecord};
use ibcm_mad::{Gid, Pkey, ServiceId};

use crate::question::{PathKey, Question};
use crate::{SaClient, SaError};

/// A request for the reversible paths between two ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathQuery {
    /// Our GID.
    pub source: Gid,
    /// The other port's.
    pub destination: Gid,
    /// The partition.
    pub pkey: Pkey,
    /// It counts only with [`Settings::key_by_service`](crate::Settings::key_by_service).
    pub service_id: ServiceId,
    /// The class of service.
    pub class: Class,
    /// Whether to ask for every path, and not just the best.
    pub all: bool,
}

/// A class of service. 0 of either kind asks for nothing in particular.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Class {
    /// A QoS class of 12 bits, as for IPv4. It is left out unless the SA says that it has QoS.
    Qos(u16),
    /// A traffic class, as for IPv6 and AF_IB.
    Traffic(u8),
}

/// A request about a multicast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MemberCall {
    /// What to do.
    pub method: MemberMethod,
    /// The group and member.
    pub record: MemberRecord,
    /// The fields of the record that count.
    pub mask: MemberMask,
}

/// What to do with an MCMemberRecord.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MemberMethod {
    /// Look it up.
    Get,
    /// Join, and create the group if need be.
    Set,
    /// Leave.
    Delete,
}

/// What a waiter gets.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Answer {
    /// At least one path, the most preferred first.
    Paths(Arc<[PathRecord]>),
    /// The SA's version of the record.
    Member(MemberRecord),
}

impl<W> SaClient<W> {
    /// Gives at least one path. If it is pending, [`poll_answer`](Self::poll_answer) returns
    /// `waiter` exactly once, by `deadline`.
    pub fn paths(
        &mut self,
        now: Instant,
        query: &PathQuery,
        deadline: Instant,
        waiter: W,
    ) -> Poll<Result<Arc<[PathRecord]>, SaError>> {
        let key = PathKey::new(query, self.settings.key_by_service);
        if let Some(outcome) = self.cache.get(now, &key) {
            self.counters.cache_hits += 1;
            return Poll::Ready(outcome.clone());
        }
        if let Some(error) = self.refusal() {
            return Poll::Ready(Err(error));
        }
        self.ask(now, Question::Paths(key), deadline, Some(waiter));
        self.wants_notices = self.settings.subscribe;
        self.keep_subscribed(now);
        Poll::Pending
    }

    /// Makes a call, for which [`poll_answer`](Self::poll_answer) returns `waiter` exactly once, by
    /// `deadline`. Nothing is cached, and only identical Gets share a MAD.
    ///
    /// Calls can overtake each other, so make one at a time for each group. A Delete whose first
    /// answer was lost is refused when it is sent again.
    pub fn member(&mut self, now: Instant, call: MemberCall, deadline: Instant, waiter: W) {
        match self.refusal() {
            Some(error) => self.answers.push_back((waiter, Err(error))),
            None => self.ask(now, Question::Member(call), deadline, Some(waiter)),
        }
    }

    /// Drops what was cached about `destination` before that time, as when a connection timed out.
    pub fn forget_paths(&mut self, destination: Gid, fetched_before: Instant) {
        self.cache.forget(destination, |fetched| fetched < fetched_before);
    }

    fn refusal(&self) -> Option<SaError> {
        let most = self.settings.most_waiting;
        if self.is_shut_down {
            return Some(SaError::ShutDown);
        }
        (self.callers >= most).then_some(SaError::QueueFull(most))
    }
}
