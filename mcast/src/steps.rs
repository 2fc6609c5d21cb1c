//! Brings what the SA holds of a group into line with what its users want, one call at a time.

use std::hash::Hash;
use std::time::{Duration, Instant};

use ibcm_mad::Gid;
use ibcm_mad::sa::{JoinState, MemberRecord};
use ibcm_sa_client::MemberMethod;

use crate::membership::{Key, Membership, STATES, User};
use crate::schedule::{LONGEST_CALL, Subject};
use crate::{Event, Group, GroupError, Memberships, requests};

const LEAVE_TIME: Duration = Duration::from_secs(5);

impl<W: Copy + Eq + Hash> Memberships<W> {
    pub(crate) fn group(&mut self, key: Key) -> &mut Membership<W> {
        self.groups.get_mut(&key).expect("a group outlasts its users, call and timer")
    }

    /// Has a user wait for `state` in the group `key`, wherever it was before.
    pub(crate) fn seat(&mut self, who: W, key: Key, state: JoinState) {
        let user = self.users.get_mut(&who).expect("only users are seated");
        if let Some(group) = self.groups.get_mut(&user.key) {
            group.users(user.state).waiting.remove(&user.ticket);
            group.users(user.state).served.remove(&user.ticket);
        }
        (user.key, user.state) = (key, state);
        let group = self.groups.entry(key).or_insert_with(Membership::new);
        group.users(state).waiting.insert(user.ticket, who);
    }

    pub(crate) fn remove(&mut self, who: &W) -> Option<User> {
        let mut user = self.users.remove(who)?;
        self.schedule.stop(&mut user.timer);
        let group = self.groups.get_mut(&user.key)?;
        group.users(user.state).waiting.remove(&user.ticket);
        group.users(user.state).served.remove(&user.ticket);
        if group.wanted().is_empty() {
            (group.is_abandoned, group.confirmed) = (true, JoinState::empty());
            (group.failed_joins, group.cause) = (0, None);
            let is_join = |id: &_| self.schedule.calls[id].request.method == MemberMethod::Set;
            self.schedule.distrust(group.call.filter(is_join));
            self.schedule.stop(&mut group.retry);
        }
        Some(user)
    }

    pub(crate) fn fail(&mut self, who: W, error: GroupError) {
        self.remove(&who);
        self.events.push(who, Event::Failed(error));
    }

    /// Takes the group's next step, if it can take one now.
    pub(crate) fn advance(&mut self, now: Instant, key: Key) {
        if !self.groups.contains_key(&key) {
            return;
        }
        self.serve(key);
        let group = self.group(key);
        if group.call.is_some() {
            return;
        }
        group.is_abandoned &= !group.held.is_empty();
        let is_pausing = group.retry.is_some();
        // Joins go first, so that a group does not vanish between one state and the other.
        if let Some(who) = group.longest_waiting().filter(|_| !group.is_abandoned && !is_pausing) {
            self.ask_to_join(now, key, who);
            if self.group(key).call.is_some() {
                return;
            }
        }
        let group = self.groups.get_mut(&key).expect("it was there above");
        match (key, group.next_to_leave()) {
            _ if is_pausing && group.failed_leaves > 0 => {}
            (Key::Named(gid), Some(state)) if (self.is_spared)(self.port, gid) => {
                group.confirmed -= state;
                group.held -= state;
                group.failed_leaves = 0;
                self.advance(now, key);
            }
            (Key::Named(gid), Some(state)) => {
                group.confirmed -= state;
                let leave = requests::leave(gid, self.port, state);
                group.call = Some(self.schedule.call(Subject::Group(key), leave, now + LEAVE_TIME));
            }
            _ if group.wanted().is_empty() => {
                self.schedule.stop(&mut group.retry);
                self.groups.remove(&key);
            }
            _ => {}
        }
    }

    fn ask_to_join(&mut self, now: Instant, key: Key, who: W) {
        let User { join, state, told, deadline, .. } = self.users[&who];
        let latest = now + LONGEST_CALL;
        let deadline = if told.is_some() { latest } else { deadline.min(latest) };
        if deadline <= now {
            // Its timer is about to fail it.
            return;
        }
        let Some(broadcast) = self.broadcast_record(join.pkey) else {
            return self.await_broadcast(now, join.pkey, key, deadline);
        };
        let gid = match key {
            Key::Named(gid) => gid,
            Key::Unnamed(_) => Gid::default(),
        };
        let request = requests::join(gid, self.port, state, &join, &broadcast);
        self.group(key).call = Some(self.schedule.call(Subject::Group(key), request, deadline));
    }

    /// Answers the users whose state the SA has confirmed.
    pub(crate) fn serve(&mut self, key: Key) {
        for state in STATES {
            let group = self.group(key);
            if !group.confirmed.contains(state) {
                continue;
            }
            let record = group.record;
            let waiting = group.users(state).waiting.values().copied().collect::<Vec<_>>();
            for who in waiting {
                if self.agrees(&who, &record) {
                    self.admit(who, Group::of(&record));
                }
            }
        }
    }

    /// Fails a new user whose terms are not the group's. If it were left to ask, it might reach a
    /// new SM first, and lock the others out.
    pub(crate) fn vet(&mut self, who: W) {
        let user = &self.users[&who];
        let group = &self.groups[&user.key];
        if user.told.is_none() && !group.confirmed.is_empty() && !self.agrees(&who, &group.record) {
            self.fail(who, GroupError::OTHER_TERMS);
        }
    }

    /// Whether the user's partition and Q_Key are the record's.
    pub(crate) fn agrees(&self, who: &W, record: &MemberRecord) -> bool {
        let join = &self.users[who].join;
        let qkey = join.qkey.or_else(|| Some(self.broadcast_record(join.pkey)?.qkey));
        join.pkey.same_partition(record.pkey) && qkey == Some(record.qkey)
    }

    fn admit(&mut self, who: W, group: Group) {
        let user = self.users.get_mut(&who).expect("only users wait");
        self.schedule.stop(&mut user.timer);
        match user.told.replace(group) {
            None => self.events.push(who, Event::Joined(group)),
            Some(before) if before != group => self.events.push(who, Event::Moved(group)),
            Some(_) => {}
        }
        let User { key, state, ticket, .. } = *user;
        let users = self.group(key).users(state);
        users.waiting.remove(&ticket);
        users.served.insert(ticket, who);
    }
}
