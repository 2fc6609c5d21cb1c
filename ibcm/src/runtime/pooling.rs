//! Lends pooled queue pairs to connections, takes them back after time-wait, and refills the pools.
//! `qp_pool` keeps the books under the lock, and this file makes the slow verbs calls outside it.

use std::time::Instant;

use ibcm_cm_core::id::{Event, IdKey};
use ibcm_datapath::PooledQp;
use ibcm_mad::{Gid, QpAttributes};

use super::entry::RawEvent;
use super::qp_pool::{Lease, Origin, QpSettings, ReadyQp};
use super::state::{Core, Due, Job};
use super::step::Runtime;
use crate::{Domain, Result};

impl Runtime {
    /// Gives a queue pair with these settings, and has their pool hold at least `wanted` from now
    /// on. If the connection has its `own` domain already, the queue pair is made in that. If not,
    /// it is one of the pool's that is not stale at `peer`, or else a new one.
    pub fn take_pooled(
        &self,
        (settings, wanted): (&QpSettings, usize),
        own: Option<Domain>,
        peer: Gid,
    ) -> Result<ReadyQp> {
        let found = self.quick_step(|core, now| {
            core.pools.want(now, settings, wanted);
            let found = own.is_none().then(|| core.pools.take(settings, peer)).flatten();
            core.schedule_pools(now);
            found
        });
        found.map_or_else(|| self.make_pooled(settings, own), Ok)
    }

    /// For a connection whose domain is needed before its sizes are known: a queue pair with a
    /// domain of its own, from the pool that it most likely wants.
    pub fn take_likely(
        &self,
        shared: &Domain,
        init: &QpAttributes,
        peer: Gid,
    ) -> Option<(QpSettings, ReadyQp)> {
        self.quick_step(|core, now| {
            let settings = core.pools.latest(shared, init)?;
            core.pools.want(now, &settings, 0);
            let ready = core.pools.take(&settings, peer)?;
            core.schedule_pools(now);
            Some((settings, ready))
        })
    }

    fn make_pooled(&self, settings: &QpSettings, own: Option<Domain>) -> Result<ReadyQp> {
        let given = own.or_else(|| settings.is_shared.then(|| settings.domain.clone()));
        let domain = given.map_or_else(|| settings.domain.device().create_domain(), Ok)?;
        let new = PooledQp::new(&domain, &settings.sizes, settings.with_probes, &settings.init)?;
        let queues = (settings.add_queues)(new, &self.monitor())?;
        Ok(ReadyQp { queues, domain, stale_at: Vec::new() })
    }

    /// Makes a queue pair for a pool that is due by `by`, or with `None` for any pool that is
    /// short. Returns whether one was needed.
    pub fn refill(&self, by: Option<Instant>) -> Result<bool> {
        let next = self.lock().pools.next_refill(by);
        let Some((settings, replaced)) = next else { return Ok(false) };
        let origin = replaced.map_or(Origin::Refill, |_| Origin::Replacement);
        let new = self.make_pooled(&settings, None).inspect_err(|cause| {
            tracing::info!("a pool of queue pairs stays short: {cause}");
            self.lock().pools.stop_refilling(&settings);
        })?;
        let surplus = self.lock().pools.put(&settings, new, origin);
        drop(surplus);
        Ok(true)
    }

    /// Resets a queue pair that has come back from a connection. Returns whether one was due.
    fn take_back(&self, now: Instant) -> bool {
        let next = self.lock().pools.next_return(now);
        let Some(lease) = next else { return false };
        let Lease { deposit, settings, stale_at, .. } = *lease;
        // The next peer could reach whatever the program still has in the domain.
        let is_reusable = |qp: &PooledQp| settings.is_shared || !qp.shares_domain();
        let Some(reset) = deposit.reset(&settings.init).filter(is_reusable) else { return true };
        let domain = reset.domain().clone();
        if let Ok(queues) = (settings.add_queues)(reset, &self.monitor()) {
            let ready = ReadyQp { queues, domain, stale_at };
            let surplus = self.lock().pools.put(&settings, ready, Origin::Return);
            drop(surplus);
        }
        true
    }

    /// Does the slow work that is due, on a worker.
    pub(super) fn fill_due_pools(&self) {
        while self.take_back(Instant::now()) || self.refill(Some(Instant::now())).unwrap_or(true) {}
        self.quick_step(|core, now| {
            core.is_filling_pools = false;
            core.schedule_pools(now);
        });
    }
}

impl Core {
    /// Starts a worker on the pools if they have work now, or else sets the timer for their next.
    pub(super) fn schedule_pools(&mut self, now: Instant) {
        match self.pools.next_deadline().filter(|_| !self.is_filling_pools) {
            Some(due) if due <= now => {
                self.is_filling_pools = true;
                self.run(Job::FillPools);
            }
            due => {
                let at = due.map(|due| self.ids.clock().read(due));
                self.set_timer(Due::Pools, at);
            }
        }
    }

    /// Notes how far a connection with a pooled queue pair has come.
    pub(super) fn follow_lease(&mut self, key: IdKey, event: &RawEvent) {
        let Ok(entry) = self.ids.data(key) else { return };
        let Some(lease) = &mut entry.lease else { return };
        match event {
            Event::Disconnected => lease.is_disconnected = true,
            Event::TimeWaitExit => lease.is_past_time_wait = true,
            Event::Rejected(_) | Event::Unreachable | Event::AddressFailed(_) => {
                let ended = entry.lease.take();
                self.run(Job::Drop(Box::new(ended)));
            }
            _ => {}
        }
    }

    /// Takes an event of a dropped connection, whose ID lives on only for its lease or its DREQ.
    pub(super) fn follow_dropped(&mut self, now: Instant, key: IdKey, event: &RawEvent) {
        // A late RTU must not send the DREQ early.
        if self.holds_dreq(key) {
            return;
        }
        let lease = self.ids.data(key).ok().and_then(|entry| entry.lease.as_ref());
        if lease.is_none_or(|lease| lease.is_past_time_wait) {
            if let Some(unused) = self.remove(now, key, false).and_then(|entry| entry.lease) {
                self.run(Job::Drop(unused));
            }
        } else if let Event::Disconnected = event {
            let _ = self.ids.disconnect(now, key);
        }
    }

    /// Returns the lease of an ID that is being destroyed, unless its queue pair goes back.
    pub(super) fn end_lease(
        &mut self,
        now: Instant,
        key: IdKey,
        mut lease: Box<Lease>,
    ) -> Option<Box<Lease>> {
        if !self.ids.disconnect_was_answered(key) {
            lease.stale_at.push(lease.peer);
        }
        let unused = self.pools.end_lease(now, lease);
        self.schedule_pools(now);
        unused
    }
}
