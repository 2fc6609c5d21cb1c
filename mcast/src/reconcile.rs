//! Brings the SA's record of a group into line with what its users want, one call at a time.
//!
//! Every change to a group ends in `advance`, which completes the joins that it can, and then sends
//! the next join or leave.

use std::hash::Hash;
use std::time::{Duration, Instant};

use ibcm_mad::Gid;
use ibcm_mad::sa::{JoinState, MemberRecord};
use ibcm_sa_client::MemberMethod;

use crate::group::GroupKey;
use crate::membership::{Membership, STATES, User};
use crate::schedule::{MAX_CALL_TIME, Target};
use crate::{Event, Group, GroupError, Memberships, requests};

const LEAVE_TIMEOUT: Duration = Duration::from_secs(5);

impl<W: Copy + Eq + Hash> Memberships<W> {
    pub(crate) fn group(&mut self, key: GroupKey) -> &mut Membership<W> {
        self.groups.get_mut(&key).expect("a group outlasts its users, call and timer")
    }

    /// Makes a user wait for `state` in the group `key`, and takes it out of any earlier group.
    pub(crate) fn enqueue(&mut self, user_id: W, key: GroupKey, state: JoinState) {
        let user = self.users.get_mut(&user_id).expect("only users are queued");
        if let Some(group) = self.groups.get_mut(&user.key) {
            group.users(user.state).waiting.remove(&user.sequence);
            group.users(user.state).joined.remove(&user.sequence);
        }
        (user.key, user.state) = (key, state);
        let group = self.groups.entry(key).or_insert_with(Membership::new);
        group.users(state).waiting.insert(user.sequence, user_id);
    }

    pub(crate) fn remove(&mut self, user_id: &W) -> Option<User> {
        let mut user = self.users.remove(user_id)?;
        self.schedule.timers.stop(&mut user.timer);
        let group = self.groups.get_mut(&user.key)?;
        group.users(user.state).waiting.remove(&user.sequence);
        group.users(user.state).joined.remove(&user.sequence);
        if group.wanted().is_empty() {
            (group.is_abandoned, group.confirmed) = (true, JoinState::empty());
            (group.failed_joins, group.cause) = (0, None);
            let is_join = |id: &_| self.schedule.calls[id].request.method == MemberMethod::Set;
            self.schedule.mark_stale(group.call.filter(is_join));
            self.schedule.timers.stop(&mut group.retry);
        }
        Some(user)
    }

    pub(crate) fn fail(&mut self, user_id: W, error: GroupError) {
        self.remove(&user_id);
        self.events.push(user_id, Event::Failed(error));
    }

    /// Takes the group's next step, if it can take one now.
    pub(crate) fn advance(&mut self, now: Instant, key: GroupKey) {
        if !self.groups.contains_key(&key) {
            return;
        }
        self.complete_joins(key);
        let group = self.group(key);
        if group.call.is_some() {
            return;
        }
        group.is_abandoned &= !group.held.is_empty();
        let is_backing_off = group.retry.is_some();
        // Joins go first, so that a group does not vanish between one state and the other.
        if let Some(user_id) =
            group.longest_waiting().filter(|_| !group.is_abandoned && !is_backing_off)
        {
            self.send_join(now, key, user_id);
            if self.group(key).call.is_some() {
                return;
            }
        }
        let group = self.groups.get_mut(&key).expect("it was there above");
        match (key, group.next_to_leave()) {
            _ if is_backing_off && group.failed_leaves > 0 => {}
            (GroupKey::Named(gid), Some(state)) if (self.must_stay)(self.port, gid) => {
                group.confirmed -= state;
                group.held -= state;
                group.failed_leaves = 0;
                self.advance(now, key);
            }
            (GroupKey::Named(gid), Some(state)) => {
                group.confirmed -= state;
                let leave = requests::leave(gid, self.port, state);
                group.call =
                    Some(self.schedule.call(Target::Group(key), leave, now + LEAVE_TIMEOUT));
            }
            _ if group.wanted().is_empty() => {
                self.schedule.timers.stop(&mut group.retry);
                self.groups.remove(&key);
            }
            _ => {}
        }
    }

    fn send_join(&mut self, now: Instant, key: GroupKey, user_id: W) {
        let User { join, state, reported, deadline, .. } = self.users[&user_id];
        let latest = now + MAX_CALL_TIME;
        let deadline = if reported.is_some() { latest } else { deadline.min(latest) };
        if deadline <= now {
            // The user's deadline has passed, and its timer is about to fail it.
            return;
        }
        let Some(broadcast) = self.broadcast_record(join.pkey) else {
            return self.await_broadcast(now, join.pkey, key, deadline);
        };
        let gid = match key {
            GroupKey::Named(gid) => gid,
            GroupKey::Unnamed(_) => Gid::default(),
        };
        let request = requests::join(gid, self.port, state, &join, &broadcast);
        self.group(key).call = Some(self.schedule.call(Target::Group(key), request, deadline));
    }

    /// Answers the users whose state the SA has confirmed.
    pub(crate) fn complete_joins(&mut self, key: GroupKey) {
        for state in STATES {
            let group = self.group(key);
            if !group.confirmed.contains(state) {
                continue;
            }
            let record = group.record;
            let waiting = group.users(state).waiting.values().copied().collect::<Vec<_>>();
            for user_id in waiting {
                if self.matches_record(&user_id, &record) {
                    self.complete_join(user_id, Group::of(&record));
                }
            }
        }
    }

    /// Fails a new user whose parameters are not the group's. If its join were sent, it might reach
    /// a new SM first, create the group with those parameters, and lock the other users out.
    pub(crate) fn fail_on_mismatch(&mut self, user_id: W) {
        let user = &self.users[&user_id];
        let group = &self.groups[&user.key];
        if user.reported.is_none()
            && !group.confirmed.is_empty()
            && !self.matches_record(&user_id, &group.record)
        {
            self.fail(user_id, GroupError::PARAMS_MISMATCH);
        }
    }

    /// Whether the user's partition and Q_Key are the record's.
    pub(crate) fn matches_record(&self, user_id: &W, record: &MemberRecord) -> bool {
        let join = &self.users[user_id].join;
        let qkey = join.qkey.or_else(|| Some(self.broadcast_record(join.pkey)?.qkey));
        join.pkey.same_partition(record.pkey) && qkey == Some(record.qkey)
    }

    fn complete_join(&mut self, user_id: W, group: Group) {
        let user = self.users.get_mut(&user_id).expect("only users wait");
        self.schedule.timers.stop(&mut user.timer);
        match user.reported.replace(group) {
            None => self.events.push(user_id, Event::Joined(group)),
            Some(before) if before != group => self.events.push(user_id, Event::Moved(group)),
            Some(_) => {}
        }
        let User { key, state, sequence, .. } = *user;
        let users = self.group(key).users(state);
        users.waiting.remove(&sequence);
        users.joined.insert(sequence, user_id);
    }
}
