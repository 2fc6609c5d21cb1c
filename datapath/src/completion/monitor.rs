//! Lets the keepalive thread collect the completions of its probes from a completion queue whose
//! owner is not polling. Each `Bell` has one `CqMonitor`.
//!
//! The keepalive thread gets the owner's completions too, and keeps them for it in order. So the
//! two must never poll the device at once, and yet the owner takes no lock and never waits. The
//! keepalive thread first marks the queue as shared, and polls only at a later call. The owner's
//! next poll sees the mark, takes what was kept, and clears the mark.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, compiler_fence};
use std::time::{Duration, Instant};

use ibcm_mad::Qpn;

use super::QpWatch;
use crate::backend::{WorkCompletion, status};
use crate::lock_free::CombiningLock;

/// What a monitor needs of the bell that owns it.
pub(crate) trait DeviceQueue {
    /// Polls the device's queue, through the back end.
    fn poll(&self, into: &mut [WorkCompletion]) -> io::Result<usize>;

    fn ring(&self);
}

/// The ID of a probe, which no queue has.
pub(crate) const PROBE: u64 = u64::MAX;
/// How long the keepalive thread waits between marking the queue and polling it. This is far longer
/// than a store takes to reach another core, so by then the owner has either seen the mark or is
/// seen to be polling. The wait spares each of the owner's polls a fence.
const SETTLING: Duration = Duration::from_millis(5);

/// The mark that the queue is shared.
const SHARED: u32 = 1;
/// The owner must take the slow path: an event has come, or a queue pair's next success must be
/// reported.
const NEWS: u32 = 2;
/// Added for each probe that is outstanding.
const ONE_PROBE: u32 = 4;

pub(crate) struct CqMonitor {
    /// `SHARED`, `NEWS` and a count of `ONE_PROBE`, so that the owner checks all with one load.
    attention: AtomicU32,
    owner_is_polling: AtomicBool,
    collected: CombiningLock<Collected>,
}

#[derive(Default)]
struct Collected {
    shared_since: Option<Instant>,
    /// The owner's completions.
    kept: VecDeque<WorkCompletion>,
    /// The status of each queue pair's first failure, or else of its probe.
    outcomes: HashMap<Qpn, u32>,
}

impl CqMonitor {
    pub fn new() -> Self {
        let (attention, owner_is_polling) = Default::default();
        Self { attention, owner_is_polling, collected: CombiningLock::new(Collected::default()) }
    }

    /// Sends the owner's next poll down the slow path, which looks for more than the device's
    /// completions.
    pub fn announce(&self) {
        self.attention.fetch_or(NEWS, SeqCst);
    }

    /// Whether anything has been announced since the last call.
    #[inline]
    pub fn take_news(&self) -> bool {
        self.attention.load(Acquire) & NEWS != 0 && self.attention.fetch_and(!NEWS, SeqCst) != 0
    }

    /// Whether a probe may be among the queue's completions.
    #[inline(always)]
    pub fn has_probes(&self) -> bool {
        self.attention.load(Acquire) >= ONE_PROBE
    }

    /// Takes a queue pair's one slot for a probe, unless it is in use or the queue pair has failed.
    pub fn begin_probe(&self, watch: &QpWatch) -> bool {
        self.attention.fetch_add(ONE_PROBE, SeqCst);
        let has_begun = watch.begin_probe();
        if !has_begun {
            self.attention.fetch_sub(ONE_PROBE, SeqCst);
        }
        has_begun
    }

    /// Frees the queue pair's slot for a probe, if it is in use.
    pub fn end_probe(&self, watch: &QpWatch, status: u32) {
        if watch.end_probe(status) {
            self.attention.fetch_sub(ONE_PROBE, SeqCst);
        }
    }

    /// Lets the owner poll the device by `poll`, unless anything else needs its attention.
    #[inline(always)]
    pub fn if_quiet<R>(&self, poll: impl FnOnce() -> Option<R>) -> Option<R> {
        self.as_owner(|attention| if attention == 0 { poll() } else { None })
    }

    /// Polls for the queue's owner. It gives `None` while the other thread is collecting, which
    /// then rings the bell.
    #[inline]
    pub fn fetch(
        &self,
        bell: &impl DeviceQueue,
        into: &mut [WorkCompletion],
    ) -> Option<io::Result<usize>> {
        self.as_owner(|attention| match attention & SHARED {
            0 => Some(bell.poll(into)),
            _ => self.fetch_shared(bell, into),
        })
    }

    #[inline(always)]
    fn as_owner<R>(&self, poll: impl FnOnce(u32) -> R) -> R {
        self.owner_is_polling.store(true, Relaxed);
        compiler_fence(SeqCst);
        let outcome = poll(self.attention.load(Acquire));
        self.owner_is_polling.store(false, Release);
        outcome
    }

    #[cold]
    fn fetch_shared(
        &self,
        bell: &impl DeviceQueue,
        into: &mut [WorkCompletion],
    ) -> Option<io::Result<usize>> {
        let mut fetched = None;
        self.collected.run_or_delegate(|Collected { kept, outcomes, shared_since }| {
            let probes = outcomes.extract_if(|_, _| true).map(|(Qpn(qpn), status)| {
                WorkCompletion { id: PROBE, qpn, status, ..WorkCompletion::default() }
            });
            let waiting = std::iter::from_fn(|| kept.pop_front()).chain(probes);
            let count = into.iter_mut().zip(waiting).map(|(to, work)| *to = work).count();
            if count == 0 {
                *shared_since = None;
                self.attention.fetch_and(!SHARED, Release);
            }
            fetched = Some(if count == 0 { bell.poll(into) } else { Ok(count) });
        });
        fetched
    }

    /// Marks the queue as shared. If it has been for a while, this polls it, and gives the status
    /// of a queue pair's probe or first failure.
    pub fn collect(&self, bell: &impl DeviceQueue, qpn: Qpn) -> io::Result<Option<u32>> {
        let (mut outcome, mut rounds) = (Ok(None), 0);
        self.collected.try_run(|collected| {
            rounds += 1;
            let before = collected.kept.len();
            if rounds == 1 {
                outcome = self.poll_all(bell, collected).map(|()| collected.outcomes.remove(&qpn));
            }
            // A further round means that the owner tried to poll meanwhile and got nothing, so it
            // must be woken.
            if rounds > 1 || collected.kept.len() > before {
                bell.ring();
            }
        });
        outcome
    }

    fn poll_all(&self, bell: &impl DeviceQueue, collected: &mut Collected) -> io::Result<()> {
        self.attention.fetch_or(SHARED, SeqCst);
        let since = collected.shared_since.get_or_insert_with(Instant::now);
        if since.elapsed() < SETTLING || self.owner_is_polling.load(SeqCst) {
            return Ok(());
        }
        let mut fetched = [WorkCompletion::default(); 16];
        while let count @ 1.. = bell.poll(&mut fetched)? {
            for work in &fetched[..count] {
                if work.id != PROBE {
                    collected.kept.push_back(*work);
                }
                if work.id == PROBE || work.status != status::SUCCESS {
                    let known = collected.outcomes.entry(Qpn(work.qpn)).or_insert(work.status);
                    *known = if *known == status::SUCCESS { work.status } else { *known };
                }
            }
        }
        Ok(())
    }
}
