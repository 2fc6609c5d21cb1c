//! Each partition's broadcast group, from which its other groups take their settings.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hash;
use std::mem;
use std::task::Poll;
use std::time::Instant;

use ibcm_mad::Pkey;
use ibcm_mad::sa::{MemberRecord, Status};
use ibcm_sa_client::SaError;

use crate::membership::Key;
use crate::schedule::{LONGEST_CALL, Subject, Timer, TimerId, pause};
use crate::{CallId, Group, GroupError, Memberships, requests};

#[derive(Default)]
pub(crate) struct Partition {
    /// From the present SM.
    pub record: Option<MemberRecord>,
    pub call: Option<CallId>,
    /// Why the last lookup failed.
    pub cause: Option<GroupError>,
    /// If an earlier SM had the group, one that denies it is probably not ready yet.
    was_found: bool,
    retry: Option<TimerId>,
    failures: u32,
    /// The groups that await the record.
    blocked: BTreeSet<Key>,
    /// Those who poll for it, known by their deadlines, and the failure that each is to see.
    askers: BTreeMap<Instant, Option<GroupError>>,
}

impl Partition {
    fn asked_until(&self, now: Instant) -> Option<Instant> {
        let pending = self.askers.iter().rev().find(|(_, failure)| failure.is_none());
        pending.map(|(&deadline, _)| deadline).filter(|&deadline| deadline > now)
    }
}

impl<W: Copy + Eq + Hash> Memberships<W> {
    /// The partition's broadcast group, without joining it. While it is pending, call again with
    /// the same deadline, after each answer and when the deadline comes. Every caller sees a
    /// failure; a call with a new deadline asks anew.
    pub fn broadcast(
        &mut self,
        now: Instant,
        pkey: Pkey,
        deadline: Instant,
    ) -> Poll<Result<Group, GroupError>> {
        if self.is_shut_down {
            return Poll::Ready(Err(SaError::ShutDown.into()));
        }
        let partition = self.partitions.entry(pkey.as_full()).or_default();
        if let Some(record) = &partition.record {
            return Poll::Ready(Ok(Group::of(record)));
        }
        if let Some(Some(failure)) = partition.askers.get(&deadline) {
            return Poll::Ready(Err(failure.clone()));
        }
        if deadline > now {
            partition.askers = partition.askers.split_off(&now);
            partition.askers.insert(deadline, None);
            self.look_up(now, pkey.as_full(), deadline);
        } else if !self.schedule.is_about_to_end(now, partition.call, deadline) {
            return Poll::Ready(Err(partition.cause.clone().unwrap_or(SaError::TimedOut.into())));
        }
        Poll::Pending
    }

    pub(crate) fn broadcast_record(&self, pkey: Pkey) -> Option<MemberRecord> {
        self.partitions.get(&pkey)?.record
    }

    pub(crate) fn await_broadcast(&mut self, now: Instant, pkey: Pkey, key: Key, until: Instant) {
        self.partitions.entry(pkey).or_default().blocked.insert(key);
        self.look_up(now, pkey, until);
    }

    fn look_up(&mut self, now: Instant, pkey: Pkey, deadline: Instant) {
        let partition = self.partitions.entry(pkey).or_default();
        if partition.call.is_none() && partition.retry.is_none() {
            let (request, deadline) =
                (requests::look_up_broadcast(pkey), deadline.min(now + LONGEST_CALL));
            partition.call = Some(self.schedule.call(Subject::Broadcast(pkey), request, deadline));
        }
    }

    pub(crate) fn looked_up(
        &mut self,
        now: Instant,
        pkey: Pkey,
        is_stale: bool,
        outcome: Result<MemberRecord, SaError>,
    ) {
        let partition = self.partitions.entry(pkey).or_default();
        partition.call = None;
        match outcome {
            _ if is_stale || self.is_shut_down => {}
            Ok(record) => {
                (partition.record, partition.was_found) = (Some(record), true);
                (partition.failures, partition.cause) = (0, None);
                partition.askers.clear();
            }
            Err(SaError::Refused(Status::NoRecords)) => {
                self.not_found(now, pkey, GroupError::NoBroadcastGroup(pkey));
            }
            Err(error) => self.not_found(now, pkey, error.into()),
        }
        self.resume(now, pkey);
    }

    fn not_found(&mut self, now: Instant, pkey: Pkey, error: GroupError) {
        let partition = self.partitions.entry(pkey).or_default();
        let is_final = error.is_final() && !partition.was_found;
        partition.cause = Some(error.clone());
        if is_final {
            for failure in partition.askers.values_mut() {
                failure.get_or_insert_with(|| error.clone());
            }
        }
        let mut is_wanted = partition.asked_until(now).is_some();
        for key in partition.blocked.clone() {
            for who in self.groups.get(&key).map(|group| group.waiting()).unwrap_or_default() {
                let user = &self.users[&who];
                if user.join.pkey != pkey {
                    continue;
                }
                match user.told.is_none() && (is_final || user.deadline <= now) {
                    true => self.fail(who, error.clone()),
                    false => is_wanted = true,
                }
            }
        }
        if is_wanted {
            let partition = self.partitions.entry(pkey).or_default();
            let at = now + pause(self.port, partition.failures);
            partition.failures = partition.failures.saturating_add(1);
            partition.retry = Some(self.schedule.start(at, Timer::Retry(Subject::Broadcast(pkey))));
        }
    }

    pub(crate) fn retry_lookup(&mut self, now: Instant, pkey: Pkey) {
        self.partitions.entry(pkey).or_default().retry = None;
        self.resume(now, pkey);
    }

    /// Lets all who await the record go on, or ask again.
    fn resume(&mut self, now: Instant, pkey: Pkey) {
        let partition = self.partitions.entry(pkey).or_default();
        let blocked = mem::take(&mut partition.blocked);
        if let Some(deadline) = partition.asked_until(now).filter(|_| !self.is_shut_down) {
            self.look_up(now, pkey, deadline);
        }
        for key in blocked {
            self.advance(now, key);
        }
    }

    /// The caller must advance every group afterwards.
    pub(crate) fn forget_broadcasts(&mut self, now: Instant) {
        for pkey in self.partitions.keys().copied().collect::<Vec<_>>() {
            let partition = self.partitions.entry(pkey).or_default();
            (partition.record, partition.failures) = (None, 0);
            partition.blocked.clear();
            self.schedule.stop(&mut partition.retry);
            self.resume(now, pkey);
        }
    }
}
