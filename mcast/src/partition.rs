//! What is known of one partition's broadcast group, and who waits for it. `broadcast` runs the
//! lookup.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use ibcm_mad::sa::MemberRecord;
use ibcm_sys::Timer;

use crate::group::GroupKey;
use crate::{CallId, GroupError};

#[derive(Default)]
pub(crate) struct Partition {
    /// The broadcast group, as the present SM has it.
    pub record: Option<MemberRecord>,
    pub call: Option<CallId>,
    /// Why the last lookup failed.
    pub cause: Option<GroupError>,
    /// Whether any SM has had the group. A new SM that denies it is then probably not ready yet.
    pub was_found: bool,
    pub retry: Option<Timer>,
    pub failures: u32,
    /// The groups that await the record.
    pub blocked: BTreeSet<GroupKey>,
    /// The callers of `Memberships::broadcast`, by their deadlines, and the failure that each is to
    /// see.
    pub pollers: BTreeMap<Instant, Option<GroupError>>,
}

impl Partition {
    pub fn polled_until(&self, now: Instant) -> Option<Instant> {
        let pending = self.pollers.iter().rev().find(|(_, failure)| failure.is_none());
        pending.map(|(&deadline, _)| deadline).filter(|&deadline| deadline > now)
    }
}
