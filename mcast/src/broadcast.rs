//! Looks up each partition's IPoIB broadcast group, whose settings the other groups copy (Linux:
//! `cma_join_ib_multicast`).
//!
//! `reconcile` holds a join back until the record is known. The record is kept until the SM
//! changes.

use std::hash::Hash;
use std::mem;
use std::task::Poll;
use std::time::Instant;

use ibcm_mad::Pkey;
use ibcm_mad::sa::{MemberRecord, Status};
use ibcm_sa_client::SaError;

use crate::group::GroupKey;
use crate::schedule::{MAX_CALL_TIME, Target, TimerKind, retry_delay};
use crate::{Group, GroupError, Memberships, requests};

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
        if let Some(Some(failure)) = partition.pollers.get(&deadline) {
            return Poll::Ready(Err(failure.clone()));
        }
        if deadline > now {
            partition.pollers = partition.pollers.split_off(&now);
            partition.pollers.insert(deadline, None);
            self.look_up(now, pkey.as_full(), deadline);
        } else if !self.schedule.is_about_to_end(now, partition.call, deadline) {
            return Poll::Ready(Err(partition.cause.clone().unwrap_or(SaError::TimedOut.into())));
        }
        Poll::Pending
    }

    pub(crate) fn broadcast_record(&self, pkey: Pkey) -> Option<MemberRecord> {
        self.partitions.get(&pkey)?.record
    }

    pub(crate) fn await_broadcast(
        &mut self,
        now: Instant,
        pkey: Pkey,
        key: GroupKey,
        until: Instant,
    ) {
        self.partitions.entry(pkey).or_default().blocked.insert(key);
        self.look_up(now, pkey, until);
    }

    fn look_up(&mut self, now: Instant, pkey: Pkey, deadline: Instant) {
        let partition = self.partitions.entry(pkey).or_default();
        if partition.call.is_none() && partition.retry.is_none() {
            let (request, deadline) =
                (requests::look_up_broadcast(pkey), deadline.min(now + MAX_CALL_TIME));
            partition.call = Some(self.schedule.call(Target::Broadcast(pkey), request, deadline));
        }
    }

    pub(crate) fn on_broadcast_response(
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
                partition.pollers.clear();
            }
            Err(SaError::Refused(Status::NoRecords)) => {
                self.on_broadcast_missing(now, pkey, GroupError::NoBroadcastGroup(pkey));
            }
            Err(error) => self.on_broadcast_missing(now, pkey, error.into()),
        }
        self.resume(now, pkey);
    }

    fn on_broadcast_missing(&mut self, now: Instant, pkey: Pkey, error: GroupError) {
        let partition = self.partitions.entry(pkey).or_default();
        let is_final = error.is_final() && !partition.was_found;
        partition.cause = Some(error.clone());
        if is_final {
            for failure in partition.pollers.values_mut() {
                failure.get_or_insert_with(|| error.clone());
            }
        }
        let mut is_wanted = partition.polled_until(now).is_some();
        for key in partition.blocked.clone() {
            for user_id in self.groups.get(&key).map(|group| group.waiting()).unwrap_or_default() {
                let user = &self.users[&user_id];
                if user.join.pkey != pkey {
                    continue;
                }
                match user.reported.is_none() && (is_final || user.deadline <= now) {
                    true => self.fail(user_id, error.clone()),
                    false => is_wanted = true,
                }
            }
        }
        if is_wanted {
            let partition = self.partitions.entry(pkey).or_default();
            let at = now + retry_delay(self.port, partition.failures);
            partition.failures = partition.failures.saturating_add(1);
            let kind = TimerKind::Retry(Target::Broadcast(pkey));
            self.schedule.set_timer(&mut partition.retry, at, kind);
        }
    }

    pub(crate) fn retry_lookup(&mut self, now: Instant, pkey: Pkey) {
        self.schedule.timers.stop(&mut self.partitions.entry(pkey).or_default().retry);
        self.resume(now, pkey);
    }

    /// Advances the groups that awaited the record, and asks again if a caller still polls for it.
    fn resume(&mut self, now: Instant, pkey: Pkey) {
        let partition = self.partitions.entry(pkey).or_default();
        let blocked = mem::take(&mut partition.blocked);
        if let Some(deadline) = partition.polled_until(now).filter(|_| !self.is_shut_down) {
            self.look_up(now, pkey, deadline);
        }
        for key in blocked {
            self.advance(now, key);
        }
    }

    /// Forgets every broadcast record. The caller must advance every group afterwards.
    pub(crate) fn forget_broadcasts(&mut self, now: Instant) {
        for pkey in self.partitions.keys().copied().collect::<Vec<_>>() {
            let partition = self.partitions.entry(pkey).or_default();
            (partition.record, partition.failures) = (None, 0);
            partition.blocked.clear();
            self.schedule.timers.stop(&mut partition.retry);
            self.resume(now, pkey);
        }
    }
}
