//! Disconnecting, destroying an ID, and shutting the stack down. Each moves the queue pair to ERR
//! before the DREQ or DREP leaves, as Linux's `rdma_disconnect` does.

use std::task::Poll;
use std::time::{Duration, Instant};

use ibcm_cm_core::id::{IdKey, IdState};
use ibcm_datapath::QpControl;
use ibcm_sys::MutexGuard;

use super::entry::{Entry, Phase};
use super::state::{Action, Core, Output};
use super::step::Runtime;
use crate::deadline::Deadline;
use crate::{Error, Result};

/// How long a shutdown waits for the host to pass its last MADs on.
const FLUSH_TIME: Duration = Duration::from_secs(1);

/// Flushes a queue pair. If even that fails the device is gone, and its queues with it.
pub(crate) fn flush(queue_pair: &QpControl) {
    if let Err(error) = queue_pair.fail() {
        tracing::debug!("cannot flush a queue pair: {error}");
    }
}

impl Runtime {
    /// Flushes an ID's queue pair with the lock given up, unless that has been done. A peer that
    /// hears of the end may reuse its memory at once, so this comes before any DREQ or DREP.
    #[inline]
    fn flush_first(&self, core: &mut MutexGuard<'_, Core>, key: IdKey) {
        let may_have_migrated = core.ids.has_alternate(key);
        let entry = core.ids.data(key).ok().filter(|entry| !entry.is_flushed);
        let queue_pair = entry.and_then(|entry| entry.qp.clone());
        if may_have_migrated || queue_pair.is_some() {
            MutexGuard::unlocked(core, || {
                if may_have_migrated {
                    self.follow_migration(key);
                }
                queue_pair.into_iter().for_each(|queue_pair| flush(&queue_pair));
            });
        }
    }

    /// Flushes the queue pair, and ends the connection or confirms that the peer has.
    pub fn disconnect(&self, key: IdKey) -> Result<()> {
        use IdState::{Accepting, Closed, Connected, Removed};
        let mut core = self.lock();
        // The end is marked before the flush, so that whoever sees the flush knows it is orderly.
        if matches!(core.entry(key)?.phase, Phase::Open) {
            core.end(key, None);
        }
        let is_due = matches!(core.ids.state(key), Some(Accepting | Connected | Closed | Removed));
        if is_due {
            self.flush_first(&mut core, key);
        }
        self.step_with(core, true, |core, now| {
            let entry = core.entry(key)?;
            entry.is_flushed |= is_due && entry.qp.is_some();
            if core.holds_dreq(key) {
                return Ok(());
            }
            Ok(core.ids.disconnect(now, key)?)
        })
    }

    /// Finishes an open connection that the peer or a failure has ended.
    pub(super) fn close(&self, key: IdKey) {
        // The peer may be answering a failure of our queue pair, which is the better cause.
        self.read_async_events();
        let state = self.lock().entry(key).ok().and_then(|entry| entry.state.clone());
        if let Some(queues) = state.and_then(|state| state.background()) {
            queues.take_completions();
        }
        let _ = self.disconnect(key);
        self.report(|core| core.close(key, None));
    }

    /// An ID's owner lets go. With a pooled queue pair, the ID lives until its time-wait is over.
    pub fn release(&self, key: IdKey) {
        self.remove(key, true);
    }

    /// Ends all that an ID is doing, and tells its peer.
    pub fn destroy(&self, key: IdKey) {
        self.remove(key, false);
    }

    fn remove(&self, key: IdKey, may_linger: bool) {
        let mut core = self.lock();
        // Whoever polls its queues meanwhile must not take the flush for a failure.
        if core.entry(key).is_ok_and(|it| !it.is_flushed && matches!(it.phase, Phase::Open)) {
            core.end(key, None);
        }
        self.flush_first(&mut core, key);
        // What is left of the entry is dropped here, as destroying a queue pair is slow.
        let entry = self.step_with(core, true, |core, now| core.remove(now, key, may_linger));
        if let Some(groups) = entry.and_then(|entry| entry.groups) {
            groups.lock().drain().for_each(|(group, _)| self.host.leave(key, group));
        }
    }

    /// Tells every peer, and gives every waiter this error.
    pub fn shut_down(&self, cause: &Error) {
        std::thread::sleep(self.quick_step(Core::wait_for_naks));
        let keys = self.quick_step(|core, _| {
            core.is_stopped = true;
            let keys: Vec<_> = core.ids.ids().collect();
            // The cause is set before the flush, so that a waiter who sees the flush knows why.
            keys.iter().for_each(|&key| core.close(key, Some(cause.clone())));
            keys
        });
        keys.into_iter().for_each(|key| self.destroy(key));
        let pools = self.lock().pools.remove(|_| true);
        drop(pools);
        self.hand_over(&mut self.lock(), true);
        self.host.flush(Instant::now() + FLUSH_TIME);
        self.report(|core| {
            let channels: Vec<_> = core.ids.channels().collect();
            channels.into_iter().for_each(|channel| core.notify_readers(channel));
        });
        self.wake_background();
    }

    /// Shuts down, and returns whether every DREQ has had its answer by the deadline.
    pub fn shut_down_gracefully(&self, deadline: Deadline) -> bool {
        let (mut lingers, mut is_first) = (false, true);
        let is_answered = self.block(deadline, |waker, is_late| {
            if std::mem::take(&mut is_first) {
                // The driver must outlive the shutdown, or the DREPs would go unread.
                let mut core = self.lock();
                lingers = core.needs_driver();
                core.lingering.extend(lingers.then(|| waker.clone()));
                drop(core);
                self.shut_down(&Error::stopped());
            }
            let mut core = self.lock();
            let is_answered = !core.ids.is_disconnecting();
            if lingers && !is_answered && !is_late && !core.has_no_driver {
                return Poll::Pending;
            }
            core.lingering.retain(|known| !known.will_wake(waker));
            Poll::Ready(is_answered)
        });
        self.wake_background();
        is_answered
    }
}

impl Core {
    pub(super) fn needs_driver(&self) -> bool {
        !self.is_stopped || !self.lingering.is_empty()
    }

    /// Whether a timer is to send a connection's DREQ, once the peer has had our NAK.
    pub(super) fn holds_dreq(&mut self, key: IdKey) -> bool {
        self.entry(key).is_ok_and(|entry| entry.awaits_nak)
            && matches!(self.ids.state(key), Some(IdState::Accepting | IdState::Connected))
    }

    /// How long until no DREQ is held any more.
    fn wait_for_naks(&mut self, now: Instant) -> Duration {
        let mut until = 0;
        for key in self.ids.ids().collect::<Vec<_>>() {
            if self.holds_dreq(key)
                && let Ok(&mut Entry { timer: Some(timer), .. }) = self.ids.data(key)
            {
                until = until.max(self.timers.time(timer));
            }
        }
        Duration::from_nanos(until.saturating_sub(self.ids.clock().read(now)))
    }

    pub(super) fn wake_lingering(&mut self) {
        for waker in &self.lingering {
            self.actions.push(Action::Wake(waker.clone()));
        }
    }

    /// Removes an ID whose queue pair has been flushed, and returns what the ID held. If it
    /// `may_linger`, it stays as `Phase::Dropped` while a DREQ or a lease still needs it.
    pub(super) fn remove(&mut self, now: Instant, key: IdKey, may_linger: bool) -> Option<Entry> {
        self.wake(key);
        let may_linger = may_linger && !self.is_stopped;
        let holds_dreq = may_linger && self.holds_dreq(key);
        let mut entry = std::mem::take(self.ids.data(key).ok()?);
        let mut timer = entry.timer.take();
        if !holds_dreq {
            self.timers.stop(&mut timer);
        }
        self.timers.stop(&mut entry.probe_timer);
        self.timers.stop(&mut entry.catch_up_timer);
        let state = self.ids.state(key);
        if let (Phase::Open, Some(qp)) = (&entry.phase, &entry.qp) {
            self.by_qp.remove(&(qp.device().clone(), qp.number()));
            if holds_dreq {
                *self.ids.data(key).ok()? =
                    Entry { phase: Phase::Dropped, timer, awaits_nak: true, ..Entry::default() };
                self.outputs.extend(self.ids.unbind(key).map(Output::Release));
                return Some(entry);
            }
            // The application has had it as a connection, confirmed or not, so it is no refusal.
            if state != Some(IdState::Closed) || !entry.is_flushed {
                let _ = self.ids.disconnect(now, key);
            }
            if let Some(lease) = entry.lease.as_deref_mut().filter(|_| may_linger) {
                use IdState::{Accepting, Connected, Disconnecting};
                let is_open = matches!(state, Some(Accepting | Connected | Disconnecting));
                let has_more_events =
                    !lease.is_past_time_wait && (is_open || lease.is_disconnected);
                if self.pools.reserve(lease) && has_more_events {
                    let kept = self.ids.data(key).ok()?;
                    (kept.phase, kept.lease) = (Phase::Dropped, entry.lease.take());
                    return Some(entry);
                }
            }
        }
        entry.lease = entry.lease.take().and_then(|lease| self.end_lease(now, key, lease));
        if let Some(binding) = self.ids.destroy_id(now, key) {
            self.collect_closed();
            self.outputs.push(Output::Release(binding));
        }
        Some(entry)
    }
}
