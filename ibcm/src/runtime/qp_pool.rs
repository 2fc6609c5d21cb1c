//! Queue pairs that wait in INIT, by their settings, and those on their way back from a connection.
//!
//! This is only the bookkeeping. Whatever it gives up is returned, to be destroyed with no lock
//! held.

use std::any::{Any, TypeId};
use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use ibcm_datapath::{Deposit, PooledQp};
use ibcm_mad::{Gid, QpAttributes};

use super::conn_state::Monitor;
use crate::{Domain, QueueSizes, Result};

/// A pool is refilled only after a pause this long, so as not to slow a burst of connects.
const REFILL_DELAY: Duration = Duration::from_millis(100);
/// How many of those that came back last are searched for one that a peer may have.
const MAX_SEARCHED: usize = 16;
/// A connection's queues are dropped just after its ID, and must be gone before it can be reset.
const RESET_DELAY: Duration = Duration::from_millis(50);
const MAX_RESET_DELAYS: u8 = 100;
/// A queue pair that is stale at more peers is not worth keeping.
const MAX_STALE_PEERS: usize = 4;

/// Gives a queue pair the queues for one type of tag.
type AddQueues = fn(PooledQp, &Weak<dyn Monitor>) -> Result<Box<dyn Any + Send>>;

/// All that a queue pair has been given by the time it is in INIT.
#[derive(Clone)]
pub(crate) struct QpSettings {
    /// The device's shared domain.
    pub domain: Domain,
    /// Whether the queue pair is in the shared domain, and not in one of its own.
    pub is_shared: bool,
    pub sizes: QueueSizes,
    pub with_probes: bool,
    pub init: QpAttributes,
    pub tag: TypeId,
    pub add_queues: AddQueues,
}

impl QpSettings {
    fn is_for(&self, shared: &Domain, init: &QpAttributes) -> bool {
        (&self.domain, self.init.port, self.init.pkey_index) == (shared, init.port, init.pkey_index)
    }
}

impl PartialEq for QpSettings {
    fn eq(&self, other: &Self) -> bool {
        (self.is_shared, self.sizes, self.with_probes, self.tag)
            == (other.is_shared, other.sizes, other.with_probes, other.tag)
            && self.is_for(&other.domain, &other.init)
    }
}

pub(crate) struct ReadyQp {
    /// What its settings' `add_queues` has made.
    pub queues: Box<dyn Any + Send>,
    pub domain: Domain,
    /// The peers that may still take it for connected, and would refuse it as stale.
    pub stale_at: Vec<Gid>,
}

/// A connection's hold on a queue pair that may go back to its pool.
pub(crate) struct Lease {
    pub deposit: Deposit,
    pub settings: QpSettings,
    pub stale_at: Vec<Gid>,
    pub peer: Gid,
    pub is_disconnected: bool,
    pub is_past_time_wait: bool,
    /// Room in the pool, from when the connection is dropped.
    reservation: Option<Arc<()>>,
    delays: u8,
}

impl Lease {
    pub fn new(deposit: Deposit, settings: QpSettings, stale_at: Vec<Gid>, peer: Gid) -> Box<Self> {
        let (is_disconnected, is_past_time_wait, reservation, delays) = Default::default();
        Box::new(Self {
            deposit,
            settings,
            stale_at,
            peer,
            is_disconnected,
            is_past_time_wait,
            reservation,
            delays,
        })
    }
}

/// How a queue pair comes to a pool.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    Refill,
    Replacement,
    Return,
}

struct Pool {
    settings: QpSettings,
    wanted: usize,
    /// Those that came back are at the front, and new ones at the back.
    ready: VecDeque<ReadyQp>,
    /// How many were passed over as stale, and are to make way for new ones.
    passed_over: usize,
    refill_at: Instant,
    /// Has a clone for each that is on its way back.
    reservations: Arc<()>,
}

impl Pool {
    /// A pool takes back up to twice what it wants. It may have been refilled while its queue pairs
    /// were lent, and resetting one is cheaper than making the next.
    fn capacity(&self) -> usize {
        2 * self.wanted
    }

    fn is_short(&self) -> bool {
        self.ready.len() < self.wanted || self.passed_over > 0
    }
}

#[derive(Default)]
pub(crate) struct QpPools {
    pools: Vec<Pool>,
    /// Each with when it may be reset.
    returning: VecDeque<(Instant, Box<Lease>)>,
}

impl QpPools {
    fn find(&mut self, settings: &QpSettings) -> Option<&mut Pool> {
        self.pools.iter_mut().find(|pool| pool.settings == *settings)
    }

    /// Has a pool hold at least `wanted` from now on.
    pub(super) fn want(&mut self, now: Instant, settings: &QpSettings, wanted: usize) {
        let refill_at = now + REFILL_DELAY;
        if let Some(pool) = self.find(settings) {
            (pool.wanted, pool.refill_at) = (pool.wanted.max(wanted), refill_at);
        } else {
            let (settings, (ready, passed_over, reservations)) =
                (settings.clone(), Default::default());
            self.pools.push(Pool { settings, wanted, ready, passed_over, refill_at, reservations });
        }
    }

    /// The settings of the pool that was used last, among a port's whose queue pairs have their own
    /// domains.
    pub(super) fn latest(&self, shared: &Domain, init: &QpAttributes) -> Option<QpSettings> {
        let fits = |pool: &&Pool| !pool.settings.is_shared && pool.settings.is_for(shared, init);
        Some(self.pools.iter().filter(fits).max_by_key(|pool| pool.refill_at)?.settings.clone())
    }

    /// Takes a queue pair that `peer` would not refuse as stale.
    pub(super) fn take(&mut self, settings: &QpSettings, peer: Gid) -> Option<ReadyQp> {
        let pool = self.find(settings)?;
        let count = pool.ready.len();
        let mut indices = (0..count.min(MAX_SEARCHED)).chain(count.checked_sub(1));
        let index = indices.find(|&index| !pool.ready[index].stale_at.contains(&peer));
        pool.passed_over += usize::from(index.is_none() && !pool.ready.is_empty());
        pool.ready.remove(index?)
    }

    /// Reserves room for a lease's queue pair, and returns whether there is any. A peer chooses how
    /// long time-wait is, so only as many may be in it as could come back.
    pub(super) fn reserve(&mut self, lease: &mut Lease) -> bool {
        let has_room = |pool: &&mut Pool| {
            pool.ready.len() + Arc::strong_count(&pool.reservations) - 1 < pool.capacity()
        };
        let pool = self.find(&lease.settings).filter(has_room);
        lease.reservation = pool.map(|pool| pool.reservations.clone());
        lease.reservation.is_some()
    }

    /// Takes the lease of an ID that is being destroyed, or gives it back if it is of no more use.
    pub(super) fn end_lease(&mut self, now: Instant, lease: Box<Lease>) -> Option<Box<Lease>> {
        let is_reusable = lease.is_past_time_wait && lease.stale_at.len() <= MAX_STALE_PEERS;
        if !is_reusable || lease.reservation.is_none() {
            return Some(lease);
        }
        self.returning.push_back((now + RESET_DELAY, lease));
        None
    }

    /// The next queue pair that is due to be reset.
    pub(super) fn next_return(&mut self, now: Instant) -> Option<Box<Lease>> {
        while self.returning.front()?.0 <= now {
            let (_, mut lease) = self.returning.pop_front()?;
            if !lease.deposit.is_in_use() || lease.delays == MAX_RESET_DELAYS {
                return Some(lease);
            }
            lease.delays += 1;
            self.returning.push_back((now + RESET_DELAY, lease));
        }
        None
    }

    /// What to make next for a pool that is due by `by`, or for any, and what that replaces.
    pub(super) fn next_refill(
        &mut self,
        by: Option<Instant>,
    ) -> Option<(QpSettings, Option<ReadyQp>)> {
        let is_due = |pool: &Pool| by.is_none_or(|by| pool.refill_at <= by);
        let pool = self.pools.iter_mut().find(|pool| pool.is_short() && is_due(pool))?;
        let stale = pool.ready.iter().position(|ready| !ready.stale_at.is_empty());
        let replaced = stale.filter(|_| pool.passed_over > 0);
        pool.passed_over = replaced.map_or(0, |_| pool.passed_over - 1);
        Some((pool.settings.clone(), replaced.and_then(|index| pool.ready.remove(index))))
    }

    /// Adds a queue pair to its pool, or gives it back if there is no room.
    pub(super) fn put(
        &mut self,
        settings: &QpSettings,
        qp: ReadyQp,
        origin: Origin,
    ) -> Option<ReadyQp> {
        let room =
            |pool: &Pool| if origin == Origin::Refill { pool.wanted } else { pool.capacity() };
        match self.find(settings).filter(|pool| pool.ready.len() < room(pool)) {
            Some(pool) if origin == Origin::Return => pool.ready.push_front(qp),
            Some(pool) => pool.ready.push_back(qp),
            None => return Some(qp),
        }
        None
    }

    /// Stops refilling a pool for which the device makes no more. The next connection starts it
    /// again.
    pub(super) fn stop_refilling(&mut self, settings: &QpSettings) {
        if let Some(pool) = self.find(settings) {
            (pool.wanted, pool.passed_over) = (pool.ready.len().min(pool.wanted), 0);
        }
    }

    /// When there is next something to reset or to make.
    pub(super) fn next_deadline(&self) -> Option<Instant> {
        let refills = self.pools.iter().filter(|pool| pool.is_short()).map(|pool| pool.refill_at);
        refills.chain(self.returning.front().map(|&(due, _)| due)).min()
    }

    pub fn count(&self) -> usize {
        self.pools.iter().map(|pool| pool.ready.len()).sum()
    }

    /// Takes out the pools and the returning queue pairs of the domains that are gone.
    pub(super) fn remove(&mut self, is_gone: impl Fn(&Domain) -> bool) -> Self {
        let all = std::mem::take(&mut self.returning).into_iter();
        let (returning, kept) = all.partition(|(_, lease)| is_gone(&lease.settings.domain));
        self.returning = kept;
        let pools = self.pools.extract_if(.., |pool| is_gone(&pool.settings.domain)).collect();
        Self { pools, returning }
    }
}
