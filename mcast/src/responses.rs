//! Handles the outcome of each join and leave, which the owner passes to `on_response`.
//!
//! A success confirms a join state. A failure ends the users that cannot succeed, and sets a retry
//! for the rest. Either way `reconcile` then takes the group's next step.

use std::hash::Hash;
use std::time::Instant;

use ibcm_mad::sa::{JoinState, MemberRecord, Status};
use ibcm_sa_client::{MemberMethod, SaError};

use crate::group::GroupKey;
use crate::membership::Membership;
use crate::mgid::is_multicast;
use crate::schedule::{Call, Target, TimerKind, retry_delay};
use crate::{CallId, Group, GroupError, Memberships};

const LEAVE_ATTEMPTS: u32 = 3;

/// After so many refusals we leave and start afresh. A wildcard then asks for a new group, since an
/// SA makes none under a name of the kind that it assigns.
const ATTEMPTS_BEFORE_RESTART: u32 = 3;

impl<W: Copy + Eq + Hash> Memberships<W> {
    /// Takes the outcome of a call from [`poll_call`](Self::poll_call).
    pub fn on_response(
        &mut self,
        now: Instant,
        id: CallId,
        outcome: Result<MemberRecord, SaError>,
    ) {
        let Some(mut call) = self.schedule.calls.remove(&id) else { return };
        let key = match call.target {
            Target::Broadcast(pkey) => {
                return self.on_broadcast_response(now, pkey, call.is_stale, outcome);
            }
            Target::Group(key) => key,
        };
        self.group(key).call = None;
        if call.request.method == MemberMethod::Delete {
            self.first_after_leave = Some(self.schedule.next_id());
        } else if outcome.is_ok() && matches!(key, GroupKey::Unnamed(_)) {
            // The SA may have chosen the very name that we were leaving.
            call.is_stale |= Some(id) < self.first_after_leave;
        }
        let state = call.request.record.join_state;
        match (call.request.method, outcome, key) {
            // The leave may have reached the SA before a later join did, so it is sent again.
            (MemberMethod::Delete, ..) if call.is_stale => {}
            (MemberMethod::Delete, outcome, _) => self.on_left(now, key, state, outcome.err()),
            (_, Err(error), _) => self.on_join_failed(now, key, &call, error),
            (_, Ok(record), GroupKey::Named(group)) => {
                self.on_joined(now, key, &call, MemberRecord { group, ..record });
            }
            (_, Ok(record), _) if is_multicast(record.group) => {
                self.on_mgid_assigned(now, key, call, record)
            }
            (_, Ok(_), _) => {
                self.on_join_failed(now, key, &call, SaError::Refused(Status::InvalidGid))
            }
        }
        self.advance(now, key);
    }

    fn on_left(&mut self, now: Instant, key: GroupKey, state: JoinState, error: Option<SaError>) {
        let group = self.group(key);
        group.failed_leaves += 1;
        let failures = group.failed_leaves;
        // A refusal means that there is no such member.
        let is_done = matches!(error, None | Some(SaError::Refused(_) | SaError::ShutDown));
        if is_done || failures >= LEAVE_ATTEMPTS {
            group.held -= state;
            group.failed_leaves = 0;
        } else {
            self.back_off(now, key, failures);
        }
    }

    fn on_joined(&mut self, now: Instant, key: GroupKey, call: &Call, record: MemberRecord) {
        let (group, state) = (self.group(key), call.request.record.join_state);
        group.held |= state;
        group.failed_leaves = 0;
        if call.is_stale {
            return;
        }
        let confirmed = group.confirmed | state;
        if Group::of(&group.record) != Group::of(&record) {
            // The users of the other state must get an event too.
            group.unconfirm();
        }
        (group.confirmed, group.record) = (confirmed, record);
        for user_id in group.waiting() {
            self.fail_on_mismatch(user_id);
        }
        self.complete_joins(key);
        let group = self.group(key);
        if group.users(state).waiting.is_empty() {
            (group.failed_joins, group.cause) = (0, None);
        } else {
            self.retry_join(now, key, GroupError::PARAMS_MISMATCH);
        }
    }

    /// Moves a wildcard join to the MGID that the SA gave it.
    fn on_mgid_assigned(
        &mut self,
        now: Instant,
        unnamed: GroupKey,
        mut call: Call,
        record: MemberRecord,
    ) {
        let key = GroupKey::Named(record.group);
        // A new SA may hand out a name that we have from the old one.
        if let Some(existing) = self.groups.get_mut(&key) {
            call.is_stale = true;
            self.schedule.mark_stale(existing.call);
            existing.unconfirm();
            self.renew_wildcards(now, key);
        }
        self.groups.entry(key).or_insert_with(Membership::new);
        for user_id in self.group(unnamed).waiting() {
            self.enqueue(user_id, key, self.users[&user_id].state);
        }
        self.on_joined(now, key, &call, record);
        self.advance(now, key);
    }

    /// Makes each wildcard user of a group ask the SA for a new group.
    fn renew_wildcards(&mut self, now: Instant, key: GroupKey) {
        for user_id in self.group(key).waiting() {
            let join = self.users[&user_id].join;
            if join.address.is_wildcard() {
                let unnamed = GroupKey::Unnamed(self.schedule.next_number());
                self.enqueue(user_id, unnamed, join.state());
                self.advance(now, unnamed);
            }
        }
    }

    fn on_join_failed(&mut self, now: Instant, key: GroupKey, call: &Call, error: SaError) {
        let requested = &call.request.record;
        // After a timeout the SA may have made the join all the same, so it must be left.
        let was_not_done = matches!(error, SaError::Refused(_) | SaError::QueueFull(_));
        if !was_not_done && matches!(key, GroupKey::Named(_)) {
            self.group(key).held |= requested.join_state;
        }
        if call.is_stale {
            return;
        }
        let error = GroupError::of_join(error);
        let is_refusal = matches!(error, GroupError::Refused(_));
        // An old SA refuses a send-only full member, so we try again as a full member. That is the
        // only other state that creates a group and keeps it alive.
        let falls_back = is_refusal && requested.join_state == JoinState::SEND_ONLY_FULL;
        let mut must_retry = false;
        for user_id in self.group(key).waiting() {
            let user = &self.users[&user_id];
            let is_affected =
                user.state == requested.join_state && self.matches_record(&user_id, requested);
            let can_renew =
                is_refusal && user.join.address.is_wildcard() && !requested.group.is_zero();
            let is_final = is_affected && error.is_final() && !can_renew;
            if is_affected && falls_back {
                self.enqueue(user_id, key, JoinState::FULL);
            } else if user.reported.is_none() && (user.deadline <= now || is_final) {
                self.fail(user_id, error.clone());
            } else if is_affected {
                must_retry = true;
                self.enqueue(user_id, key, user.join.state());
            }
        }
        if must_retry {
            self.retry_join(now, key, error);
            let group = self.group(key);
            if is_refusal
                && group.failed_joins >= ATTEMPTS_BEFORE_RESTART
                && !requested.group.is_zero()
            {
                // Our own membership may be all that keeps the group alive with other parameters,
                // so we leave before the next join.
                group.is_abandoned |= group.confirmed.is_empty();
                self.renew_wildcards(now, key);
            }
        }
    }

    fn retry_join(&mut self, now: Instant, key: GroupKey, cause: GroupError) {
        let group = self.group(key);
        let failures = group.failed_joins;
        (group.failed_joins, group.cause) = (failures.saturating_add(1), Some(cause));
        self.back_off(now, key, failures);
    }

    fn back_off(&mut self, now: Instant, key: GroupKey, failures: u32) {
        let at = now + retry_delay(self.port, failures);
        let group = self.groups.get_mut(&key).expect("a group outlasts its call");
        self.schedule.set_timer(&mut group.retry, at, TimerKind::Retry(Target::Group(key)));
    }
}
