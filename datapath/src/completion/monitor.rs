//! Lets another thread monitor a completion queue whose owner is not polling.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ibcm_sys::{Generation, Mutex};

use super::{Bell, QueueId, WcStatus};
use crate::backend::{WorkCompletion, status};

/// The ID of a probe. No queue has it, so the completion queue's owner skips it.
pub(crate) const PROBE: u64 = u64::MAX;

/// What a queue pair's completions say of its connection. Each is reported once at most.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sign {
    /// A message has arrived, so the peer is ready.
    Received,
    /// A request has failed, so the queue pair is in ERR.
    Failed(WcStatus),
}

/// Sees each work completion of one queue pair, and reports its [`Sign`]s.
pub(crate) struct CqMonitor {
    report: Box<dyn Fn(Sign) + Send + Sync>,
    pub awaits_receive: AtomicBool,
    has_failed: AtomicBool,
    /// `None` if there will be no probes, and so only the owner polls.
    probing: Option<Mutex<Probing>>,
    /// In a child of `fork`, a thread that is gone may hold the lock.
    generation: Generation,
}

#[derive(Default)]
struct Probing {
    is_outstanding: bool,
    /// The owner's completions that were fetched in search of a probe's.
    deferred: VecDeque<WorkCompletion>,
}

impl CqMonitor {
    pub fn new(with_probes: bool, report: Box<dyn Fn(Sign) + Send + Sync>) -> Self {
        Self {
            report,
            awaits_receive: true.into(),
            has_failed: false.into(),
            probing: with_probes.then(Mutex::default),
            generation: Generation::current(),
        }
    }

    /// Whether the owner must still fetch through it.
    pub fn needs_completions(&self) -> bool {
        self.probing.is_some() || self.awaits_receive.load(Relaxed)
    }

    pub fn fail(&self, failure: WcStatus) {
        if !self.generation.is_inherited() && !self.has_failed.swap(true, Relaxed) {
            (self.report)(Sign::Failed(failure));
        }
    }

    /// Polls for the queue's owner, starting with the completions that a probe has deferred.
    pub fn fetch(&self, bell: &Bell, into: &mut [WorkCompletion]) -> io::Result<usize> {
        let Some(probing) = self.probing() else { return self.poll(bell, into, &mut false) };
        let probing = &mut *probing.lock();
        let count = into.len().min(probing.deferred.len());
        if count == 0 {
            return self.poll(bell, into, &mut probing.is_outstanding);
        }
        into.iter_mut().zip(probing.deferred.drain(..count)).for_each(|(to, work)| *to = work);
        Ok(count)
    }

    /// Collects the last probe, and if that has succeeded, calls `post` for another.
    pub fn probe(&self, bell: &Bell, post: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let Some(probing) = self.probing() else { return Ok(()) };
        let probing = &mut *probing.lock();
        let mut fetched = [WorkCompletion::default(); 16];
        while probing.is_outstanding {
            let count = self.poll(bell, &mut fetched, &mut probing.is_outstanding)?;
            if count == 0 {
                return Ok(());
            }
            probing.deferred.extend(fetched[..count].iter().filter(|work| work.id != PROBE));
        }
        if !self.has_failed.load(Relaxed) {
            post()?;
            probing.is_outstanding = true;
        }
        Ok(())
    }

    fn probing(&self) -> Option<&Mutex<Probing>> {
        self.probing.as_ref().filter(|_| !self.generation.is_inherited())
    }

    fn poll(
        &self,
        bell: &Bell,
        into: &mut [WorkCompletion],
        is_outstanding: &mut bool,
    ) -> io::Result<usize> {
        // SAFETY: the bell keeps the queue alive.
        let count = unsafe { bell.device().backend().poll(bell.queue(), into) }?;
        for work in &into[..count] {
            *is_outstanding &= work.id != PROBE;
            if work.status != status::SUCCESS {
                self.fail(WcStatus::from_code(work.status));
            } else if work.id != PROBE
                && QueueId::from_wr_id(work.id).queue() == 1
                && self.awaits_receive.load(Relaxed)
            {
                self.awaits_receive.store(false, Relaxed);
                (self.report)(Sign::Received);
            }
        }
        Ok(count)
    }
}
