//! `Memberships`: one port's groups, and the calls of its owner.
//!
//! A call records what a user wants, and `reconcile` works out what to ask the SA. The owner passes
//! those requests to the port's `SaClient`, and the answers back to `responses`.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::time::Instant;

use ibcm_mad::{Gid, Pkey};
use ibcm_sa_client::{MemberCall, SaError};

use crate::events::Events;
use crate::group::GroupKey;
use crate::membership::{Membership, User};
use crate::partition::Partition;
use crate::requests::look_up_member;
use crate::schedule::{GRACE, Schedule, Target, TimerKind};
use crate::{CallId, Event, GroupError, Join, infiniband_mgid};

/// The groups that one port is in. `W` is whatever tells the caller's users apart.
///
/// The SA knows ports, not users, so all users of a group and join state share one membership.
/// A port whose send-only users outlast its full ones stays a full member until they too leave.
pub struct Memberships<W> {
    pub(crate) port: Gid,
    pub(crate) users: HashMap<W, User>,
    pub(crate) groups: BTreeMap<GroupKey, Membership<W>>,
    /// By the P_Key of a full member.
    pub(crate) partitions: BTreeMap<Pkey, Partition>,
    pub(crate) schedule: Schedule<W>,
    pub(crate) events: Events<W>,
    /// A call with a lower ID than this may have overlapped a leave that has since ended.
    pub(crate) first_after_leave: Option<CallId>,
    pub(crate) is_shut_down: bool,
    pub(crate) must_stay: fn(Gid, Gid) -> bool,
}

impl<W: Copy + Eq + Hash> Memberships<W> {
    /// For the port with this GID.
    pub fn new(port: Gid) -> Self {
        Self {
            port,
            users: HashMap::new(),
            groups: BTreeMap::new(),
            partitions: BTreeMap::new(),
            schedule: Schedule::new(),
            events: Events::new(),
            first_after_leave: None,
            is_shut_down: false,
            must_stay: |_, _| false,
        }
    }

    /// Keeps the port in the groups that something else on it relies on, such as the kernel.
    /// `must_stay` gets the port's GID and the group's, each time that a leave is due.
    #[must_use]
    pub fn staying_in(self, must_stay: fn(Gid, Gid) -> bool) -> Self {
        Self { must_stay, ..self }
    }

    /// Joins a group. Exactly one [`Event::Joined`] or [`Event::Failed`] follows, unless `user_id`
    /// leaves first. If `user_id` is in a group already, it leaves that one.
    ///
    /// The SA makes a group for every wildcard request that reaches it. If the answer is lost, we
    /// do not learn that group's MGID, and so cannot leave it.
    pub fn join(&mut self, now: Instant, user_id: W, join: &Join, deadline: Instant) {
        if self.users.contains_key(&user_id) {
            self.leave(now, &user_id);
        }
        let key = match infiniband_mgid(join.address, join.space, join.pkey) {
            _ if self.is_shut_down => {
                return self.events.push(user_id, Event::Failed(SaError::ShutDown.into()));
            }
            Err(error) => return self.events.push(user_id, Event::Failed(error)),
            Ok(gid) if gid.is_zero() => GroupKey::Unnamed(self.schedule.next_number()),
            Ok(gid) => GroupKey::Named(gid),
        };
        let (sequence, state) = (self.schedule.next_number(), join.state());
        let mut timer = None;
        self.schedule.set_timer(&mut timer, deadline, TimerKind::Deadline(user_id));
        let join = Join { pkey: join.pkey.as_full(), ..*join };
        self.users
            .insert(user_id, User { join, key, sequence, state, reported: None, deadline, timer });
        self.enqueue(user_id, key, state);
        self.fail_on_mismatch(user_id);
        self.advance(now, key);
    }

    /// Leaves, or cancels the join. No event for `user_id` follows, not even one that was queued.
    pub fn leave(&mut self, now: Instant, user_id: &W) {
        self.events.withdraw(user_id);
        if let Some(user) = self.remove(user_id) {
            self.advance(now, user.key);
        }
    }

    /// Joins everything again if the port has another GID now, as with a new subnet prefix.
    pub fn set_port(&mut self, now: Instant, port: Gid) {
        if std::mem::replace(&mut self.port, port) != port {
            self.sm_changed(now);
        }
    }

    /// Joins everything again, for as long as it takes, since a new SM knows no members.
    pub fn sm_changed(&mut self, now: Instant) {
        for call in self.schedule.calls.values_mut() {
            call.is_stale = true;
        }
        self.forget_broadcasts(now);
        for key in self.keys() {
            let group = self.group(key);
            group.unconfirm();
            for user_id in group.waiting() {
                self.enqueue(user_id, key, self.users[&user_id].join.state());
            }
            self.cancel_backoff(now, key);
        }
    }

    /// A call that finds no record if the SA has forgotten the port, as it does when it restarts.
    pub fn membership_check(&self) -> Option<MemberCall> {
        self.groups
            .values()
            .find(|group| !group.confirmed.is_empty() && group.call.is_none())
            .map(|group| look_up_member(group.record.group, self.port))
    }

    /// Leaves every group, and fails pending and later joins. Go on making its calls until it
    /// [is idle](Self::is_idle).
    pub fn shut_down(&mut self, now: Instant) {
        self.is_shut_down = true;
        for user_id in self.users.keys().copied().collect::<Vec<_>>() {
            if self.remove(&user_id).is_some_and(|user| user.reported.is_none()) {
                self.events.push(user_id, Event::Failed(SaError::ShutDown.into()));
            }
        }
        self.forget_broadcasts(now);
        for key in self.keys() {
            self.cancel_backoff(now, key);
        }
    }

    /// Whether it has no membership, and no call is outstanding or due.
    pub fn is_idle(&self) -> bool {
        self.groups.is_empty() && self.schedule.calls.is_empty() && self.schedule.timers.is_empty()
    }

    /// The next call for [`SaClient::member`](ibcm_sa_client::SaClient::member), and its deadline.
    /// Pass the outcome of each to [`on_response`](Self::on_response).
    pub fn poll_call(&mut self) -> Option<(CallId, MemberCall, Instant)> {
        self.schedule.unsent.pop_front()
    }

    /// The next thing that a user must know.
    pub fn poll_event(&mut self) -> Option<(W, Event)> {
        self.events.pop()
    }

    /// When [`handle_timers`](Self::handle_timers) next has work.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.schedule.timers.first().map(|((at, _), _)| at)
    }

    /// Fires the timers that are due.
    pub fn handle_timers(&mut self, now: Instant) {
        while let Some(kind) = self.schedule.timers.due((now, u64::MAX)) {
            match kind {
                TimerKind::Deadline(user_id) => self.expire(now, user_id),
                TimerKind::Retry(Target::Broadcast(pkey)) => self.retry_lookup(now, pkey),
                TimerKind::Retry(Target::Group(key)) => {
                    let group = self.groups.get_mut(&key).expect("a group outlasts its timer");
                    self.schedule.timers.stop(&mut group.retry);
                    self.advance(now, key);
                }
            }
        }
    }

    /// Fails a user at its deadline, with the last error that its group or partition had.
    fn expire(&mut self, now: Instant, user_id: W) {
        let user = self.users.get_mut(&user_id).expect("a deadline ends with its user");
        let (key, group) = (user.key, &self.groups[&user.key]);
        let lookup = self.partitions.get(&user.join.pkey).filter(|found| found.record.is_none());
        let (call, cause) = match lookup {
            Some(partition) => (partition.call, &partition.cause),
            None => (group.call, &group.cause),
        };
        if self.schedule.is_about_to_end(now, call, user.deadline) {
            self.schedule.set_timer(
                &mut user.timer,
                user.deadline + GRACE,
                TimerKind::Deadline(user_id),
            );
            return;
        }
        let cause = cause.clone().unwrap_or(GroupError::Subnet(SaError::TimedOut));
        self.fail(user_id, cause);
        self.advance(now, key);
    }

    fn keys(&self) -> Vec<GroupKey> {
        self.groups.keys().copied().collect()
    }

    /// Ends the group's backoff.
    fn cancel_backoff(&mut self, now: Instant, key: GroupKey) {
        if let Some(group) = self.groups.get_mut(&key) {
            (group.failed_joins, group.cause) = (0, None);
            self.schedule.timers.stop(&mut group.retry);
            self.advance(now, key);
        }
    }
}
