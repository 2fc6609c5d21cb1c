//! The port's membership of one group: the join states that its users want, and those that the SA
//! has. `reconcile` compares the two, and `responses` updates them.

use std::collections::BTreeMap;
use std::time::Instant;

use ibcm_mad::sa::{JoinState, MemberRecord};
use ibcm_sys::Timer;

use crate::group::GroupKey;
use crate::{CallId, Group, GroupError, Join};

pub(crate) const STATES: [JoinState; 2] = [JoinState::FULL, JoinState::SEND_ONLY_FULL];

pub(crate) struct User {
    pub join: Join,
    pub key: GroupKey,
    /// Its place in the order of joining.
    pub sequence: u64,
    /// The join state that the user relies on: the one it asked for, unless the SA refused that.
    pub state: JoinState,
    /// The group as it was last reported to the user. Once this is set, the user has no deadline
    /// and cannot fail.
    pub reported: Option<Group>,
    pub deadline: Instant,
    pub timer: Option<Timer>,
}

/// The users of one join state, in the order of joining.
pub(crate) struct Users<W> {
    pub waiting: BTreeMap<u64, W>,
    pub joined: BTreeMap<u64, W>,
}

pub(crate) struct Membership<W> {
    users: [Users<W>; 2],
    /// The states that the SA may have, and that must be left.
    pub held: JoinState,
    /// The states that the present SA is known to have.
    pub confirmed: JoinState,
    /// The group, while any state is confirmed.
    pub record: MemberRecord,
    /// Whether every state must be left before the next join, which may have other parameters.
    pub is_abandoned: bool,
    pub call: Option<CallId>,
    pub retry: Option<Timer>,
    pub failed_joins: u32,
    pub failed_leaves: u32,
    /// Why the last join failed.
    pub cause: Option<GroupError>,
}

impl<W: Copy> Membership<W> {
    pub fn new() -> Self {
        Self {
            users: STATES.map(|_| Users { waiting: BTreeMap::new(), joined: BTreeMap::new() }),
            held: JoinState::empty(),
            confirmed: JoinState::empty(),
            record: MemberRecord::default(),
            is_abandoned: false,
            call: None,
            retry: None,
            failed_joins: 0,
            failed_leaves: 0,
            cause: None,
        }
    }

    pub fn users(&mut self, state: JoinState) -> &mut Users<W> {
        &mut self.users[usize::from(state != JoinState::FULL)]
    }

    /// The states that have users.
    pub fn wanted(&self) -> JoinState {
        let is_used = |users: &Users<W>| !users.waiting.is_empty() || !users.joined.is_empty();
        STATES
            .into_iter()
            .zip(&self.users)
            .filter(|(_, users)| is_used(users))
            .map(|x| x.0)
            .collect()
    }

    /// The next join state to leave. States are left one at a time, since the SA refuses the whole
    /// of a leave that names one it lacks (OpenSM: `validate_delete`).
    ///
    /// A port that is in both states stays a full member until it has left the other. OpenSM would
    /// otherwise drop it from both, and never free the group (`osm_mgrp_remove_port`).
    pub fn next_to_leave(&self) -> Option<JoinState> {
        let wanted = if self.is_abandoned { JoinState::empty() } else { self.wanted() };
        let last = STATES.into_iter().rfind(|&state| self.held.contains(state));
        last.filter(|&state| !wanted.contains(state))
    }

    pub fn longest_waiting(&self) -> Option<W> {
        let firsts = self.users.iter().filter_map(|users| users.waiting.first_key_value());
        firsts.min_by_key(|(sequence, _)| **sequence).map(|(_, user_id)| *user_id)
    }

    pub fn waiting(&self) -> Vec<W> {
        self.users.iter().flat_map(|users| users.waiting.values()).copied().collect()
    }

    /// Makes every user wait until the SA confirms its state again.
    pub fn unconfirm(&mut self) {
        self.confirmed = JoinState::empty();
        for users in &mut self.users {
            users.waiting.append(&mut users.joined);
        }
    }
}
