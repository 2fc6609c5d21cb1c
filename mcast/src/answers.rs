//! What the SA's answers lead to.

use std::hash::Hash;
use std::time::Instant;

use ibcm_mad::sa::{JoinState, MemberRecord, Status};
use ibcm_sa_client::{MemberMethod, SaError};

use crate::membership::{Key, Membership};
use crate::mgid::is_multicast;
use crate::schedule::{Call, Subject, Timer, pause};
use crate::{CallId, Group, GroupError, Memberships};

const LEAVE_ATTEMPTS: u32 = 3;

/// After so many refusals we leave and start afresh. A wildcard then asks for a new group, since an
/// SA makes none under a name of the kind that it assigns.
const ATTEMPTS_BEFORE_RESTART: u32 = 3;

impl<W: Copy + Eq + Hash> Memberships<W> {
    /// Takes the outcome of a call from [`poll_call`](Self::poll_call).
    pub fn answered(&mut self, now: Instant, id: CallId, outcome: Result<MemberRecord, SaError>) {
        let Some(mut call) = self.schedule.calls.remove(&id) else { return };
        let key = match call.subject {
            Subject::Broadcast(pkey) => return self.looked_up(now, pkey, call.is_stale, outcome),
            Subject::Group(key) => key,
        };
        self.group(key).call = None;
        if call.request.method == MemberMethod::Delete {
            self.first_after_leave = Some(self.schedule.next_id());
        } else if outcome.is_ok() && matches!(key, Key::Unnamed(_)) {
            // The SA may have chosen the very name that we were leaving.
            call.is_stale |= Some(id) < self.first_after_leave;
        }
        let state = call.request.record.join_state;
        match (call.request.method, outcome, key) {
            // It may have come before a join that has been made since, so it is made again.
            (MemberMethod::Delete, ..) if call.is_stale => {}
            (MemberMethod::Delete, outcome, _) => self.left(now, key, state, outcome.err()),
            (_, Err(error), _) => self.not_joined(now, key, &call, error),
            (_, Ok(record), Key::Named(group)) => {
                self.joined(now, key, &call, MemberRecord { group, ..record });
            }
            (_, Ok(record), _) if is_multicast(record.group) => self.named(now, key, call, record),
            (_, Ok(_), _) => self.not_joined(now, key, &call, SaError::Refused(Status::InvalidGid)),
        }
        self.advance(now, key);
    }

    fn left(&mut self, now: Instant, key: Key, state: JoinState, error: Option<SaError>) {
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

    fn joined(&mut self, now: Instant, key: Key, call: &Call, record: MemberRecord) {
        let (group, state) = (self.group(key), call.request.record.join_state);
        group.held |= state;
        group.failed_leaves = 0;
        if call.is_stale {
            return;
        }
        let confirmed = group.confirmed | state;
        if Group::of(&group.record) != Group::of(&record) {
            // The users of the other state must hear of it too.
            group.doubt();
        }
        (group.confirmed, group.record) = (confirmed, record);
        for who in group.waiting() {
            self.vet(who);
        }
        self.serve(key);
        let group = self.group(key);
        if group.users(state).waiting.is_empty() {
            (group.failed_joins, group.cause) = (0, None);
        } else {
            self.retry_join(now, key, GroupError::OTHER_TERMS);
        }
    }

    /// Files a wildcard join under the MGID that the SA gave it.
    fn named(&mut self, now: Instant, unnamed: Key, mut call: Call, record: MemberRecord) {
        let key = Key::Named(record.group);
        // A new SA may hand out a name that we have from the old one.
        if let Some(namesake) = self.groups.get_mut(&key) {
            call.is_stale = true;
            self.schedule.distrust(namesake.call);
            namesake.doubt();
            self.renew_wildcards(now, key);
        }
        self.groups.entry(key).or_insert_with(Membership::new);
        for who in self.group(unnamed).waiting() {
            self.seat(who, key, self.users[&who].state);
        }
        self.joined(now, key, &call, record);
        self.advance(now, key);
    }

    fn renew_wildcards(&mut self, now: Instant, key: Key) {
        for who in self.group(key).waiting() {
            let join = self.users[&who].join;
            if join.address.is_wildcard() {
                let unnamed = Key::Unnamed(self.schedule.next_number());
                self.seat(who, unnamed, join.state());
                self.advance(now, unnamed);
            }
        }
    }

    fn not_joined(&mut self, now: Instant, key: Key, call: &Call, error: SaError) {
        let asked = &call.request.record;
        let was_not_done = matches!(error, SaError::Refused(_) | SaError::QueueFull(_));
        if !was_not_done && matches!(key, Key::Named(_)) {
            self.group(key).held |= asked.join_state;
        }
        if call.is_stale {
            return;
        }
        let error = GroupError::of_join(error);
        let is_refusal = matches!(error, GroupError::Refused(_));
        // Of the states that old SAs know, only a full member makes a group and keeps it alive.
        let falls_back = is_refusal && asked.join_state == JoinState::SEND_ONLY_FULL;
        let mut must_retry = false;
        for who in self.group(key).waiting() {
            let user = &self.users[&who];
            let was_for_it = user.state == asked.join_state && self.agrees(&who, asked);
            let can_renew = is_refusal && user.join.address.is_wildcard() && !asked.group.is_zero();
            let is_hopeless = was_for_it && error.is_final() && !can_renew;
            if was_for_it && falls_back {
                self.seat(who, key, JoinState::FULL);
            } else if user.told.is_none() && (user.deadline <= now || is_hopeless) {
                self.fail(who, error.clone());
            } else if was_for_it {
                must_retry = true;
                self.seat(who, key, user.join.state());
            }
        }
        if must_retry {
            self.retry_join(now, key, error);
            let group = self.group(key);
            if is_refusal && group.failed_joins >= ATTEMPTS_BEFORE_RESTART && !asked.group.is_zero()
            {
                // What we hold may be all that keeps the group alive on other terms.
                group.is_abandoned |= group.confirmed.is_empty();
                self.renew_wildcards(now, key);
            }
        }
    }

    fn retry_join(&mut self, now: Instant, key: Key, cause: GroupError) {
        let group = self.group(key);
        let failures = group.failed_joins;
        (group.failed_joins, group.cause) = (failures.saturating_add(1), Some(cause));
        self.back_off(now, key, failures);
    }

    fn back_off(&mut self, now: Instant, key: Key, failures: u32) {
        let at = now + pause(self.port, failures);
        let timer = self.schedule.start(at, Timer::Retry(Subject::Group(key)));
        let mut earlier = self.group(key).retry.replace(timer);
        self.schedule.stop(&mut earlier);
    }
}
