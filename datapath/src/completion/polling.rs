//! Polling: takes the device's completions, and hands back what they end.
//!
//! Most work completions are the success of the oldest request of the same queue pair as the one
//! before. `Completions::next` handles those on an inlined fast path, with no lookup. All others
//! take the slow path, `next_of_any_kind`, which also decides whether the next may take the fast
//! one.

use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::Arc;

use ibcm_mad::Qpn;
use rustix::io::Errno;

use super::fetched::Current;
use super::{Completion, CompletionQueue, PROBE, QueueId, TrackedSrq, WcStatus};
use crate::backend::{WorkCompletion, status};
use crate::cold::unusual;

/// Where the next completion comes from.
pub(super) enum Source {
    /// The next fetched one, which the queue pair with this index awaits.
    Fetched(usize),
    /// The next fetched one, for the shared receive queue with this index.
    Shared(usize),
    /// The queue of completions that we have made ourselves.
    Synthetic,
}

impl<T> CompletionQueue<T> {
    /// Yields completions until there are none, without waiting. Those that are not taken from the
    /// iterator stay queued. If the device cannot be polled, the iterator ends, and the next
    /// [`arm`](Self::arm) or [`wait`](Self::wait) returns the error.
    #[doc(alias = "ibv_poll_cq")]
    #[inline(always)]
    pub fn poll(&mut self) -> Completions<'_, T> {
        Completions(self)
    }

    /// Looks until there is a completion to hand out, and acts on the events that come before it.
    #[inline(never)]
    pub(super) fn find(&mut self) -> Option<Source> {
        while self.synthetic.is_empty() {
            while let Some(&WorkCompletion { id, qpn, status, .. }) = self.fetched.peek() {
                let index = QueueId::from_wr_id(id).index();
                if self.qps.get(index).is_some_and(|qp| qp.awaits(id)) {
                    return Some(Source::Fetched(index));
                }
                if self.srqs.get(index).is_some_and(|srq| srq.queue_id == QueueId::from_wr_id(id)) {
                    return Some(Source::Shared(index));
                }
                // It ends no request of ours.
                self.fetched.advance();
                if id == PROBE {
                    self.end_probe(qpn, status);
                }
            }
            if self.bell.monitor().take_news() {
                self.fetched.current = Current::none();
            }
            if self.has_events() {
                self.fetched.current = Current::none();
                // The fast path must not fetch until the event is handled, however busy the queue
                // is.
                self.bell.monitor().announce();
                self.process_event()?;
            } else if self.fetch()? == 0 {
                return None;
            }
        }
        Some(Source::Synthetic)
    }

    #[inline]
    fn has_events(&self) -> bool {
        self.event.is_some() || !self.events.is_empty()
    }

    #[inline(never)]
    fn next_of_any_kind(&mut self) -> Option<Completion<T>> {
        loop {
            let completion = match self.find()? {
                Source::Fetched(index) => self.complete(index),
                Source::Shared(index) => self.complete_shared(index),
                Source::Synthetic => self.synthetic.pop_front(),
            };
            if !self.synthetic.is_empty() {
                self.fetched.current = Current::none();
                self.bell.monitor().announce();
            }
            if completion.is_some() {
                return completion;
            }
        }
    }

    #[inline]
    fn complete(&mut self, index: usize) -> Option<Completion<T>> {
        let (work, has_events) = (*self.fetched.peek()?, self.has_events());
        let qp = &mut self.qps[index];
        // A work completion also ends the unsignalled requests before its own, one in each call. It
        // is consumed only with its own request.
        if qp.is_next(work.id) {
            self.fetched.advance();
        }
        // SAFETY: `find` has checked that the queue pair awaits this completion.
        let completion = unsafe { qp.complete(&work, &mut self.synthetic) };
        let is_usual = !has_events && qp.on_ethernet.is_none() && qp.watch.awaits_nothing();
        let [sends, receives] = qp.rings.each_ref().map(|ring| NonNull::from(Arc::as_ref(ring)));
        self.fetched.current =
            if is_usual { Current { sends, receives, qpn: qp.qpn } } else { Current::none() };
        completion
    }

    fn complete_shared(&mut self, index: usize) -> Option<Completion<T>> {
        let work = &self.fetched.peek().copied()?;
        self.fetched.advance();
        let slot = self.srqs[index].slots.take(work.id as u32, TrackedSrq::<T>::VERSION)?;
        let qpn = Qpn(work.qpn);
        match self.by_number.get(&qpn) {
            // A late flush may bear the number of a newer queue pair, whose loans must go on.
            Some(&index) if work.status != status::FLUSHED => {
                let failed = work.status != status::SUCCESS;
                self.qps[index].finish(slot, work, failed, &mut self.synthetic)
            }
            _ if work.status != status::SUCCESS => slot.fail(qpn, WcStatus::from_code(work.status)),
            _ => slot.succeed(qpn, work),
        }
    }

    /// Polls the device through its back end. It gives `None` if that cannot be done just now.
    pub(super) fn fetch(&mut self) -> Option<usize> {
        let count = self.bell.monitor().fetch(&self.bell, self.fetched.all())?;
        let count = count.unwrap_or_else(|cause| {
            self.failure = Some(cause);
            0
        });
        self.accept_fetched(count);
        Some(count)
    }

    /// Takes what the provider's own function has given, and returns whether that is anything.
    #[inline(never)]
    fn accept_polled(&mut self, count: c_int) -> bool {
        match usize::try_from(count) {
            Ok(count) => self.accept_fetched(count),
            Err(_) => self.failure = Some(Errno::IO.into()),
        }
        count > 0
    }

    #[inline]
    fn accept_fetched(&mut self, count: usize) {
        self.fetched.set_count(count);
        if count > 1 && self.bell.monitor().has_probes() {
            self.end_probes(count);
        }
    }

    /// Ends the probes among the fetched completions at once. The program may stop polling before
    /// it reaches them, and a queue pair sends no probe until its last one has ended. Each gets a
    /// QPN that no queue pair has, so that `find` does not end it again.
    #[cold]
    fn end_probes(&mut self, count: usize) {
        for index in 0..count {
            let work = &mut self.fetched.all()[index];
            if work.id == PROBE {
                let (qpn, status) = (std::mem::replace(&mut work.qpn, !0), work.status);
                self.end_probe(qpn, status);
            }
        }
    }

    #[cold]
    fn end_probe(&self, qpn: u32, status: u32) {
        if let Some(&index) = self.by_number.get(&Qpn(qpn)) {
            self.bell.monitor().end_probe(&self.qps[index].watch, status);
        }
    }
}

/// The completions that are ready, in each queue's order of posting. Loans, and the receives of a
/// shared queue, end in any order.
#[derive(Debug)]
#[must_use = "nothing is polled until the iterator is used"]
pub struct Completions<'a, T>(pub(super) &'a mut CompletionQueue<T>);

impl<T> Iterator for Completions<'_, T> {
    type Item = Completion<T>;

    #[inline(always)]
    fn next(&mut self) -> Option<Completion<T>> {
        let queue = &mut *self.0;
        'usual: {
            let (mut next, mut after) = (queue.fetched.next, queue.fetched.next.wrapping_add(1));
            if queue.fetched.is_empty() {
                let (direct, mut all) = (&queue.fetched.direct, queue.fetched.all);
                next = all.as_ptr().cast_const().cast();
                // SAFETY: the bell keeps the device's queue alive, and we own `all`.
                let polled = queue.bell.monitor().if_quiet(|| unsafe { direct.poll(all.as_mut()) });
                let Some(count) = polled else { break 'usual };
                if count == 1 {
                    // A single completion is handed out without being entered in `fetched`, unless
                    // it needs the slow path.
                    after = queue.fetched.end;
                } else if queue.accept_polled(count) {
                    after = next.wrapping_add(1);
                } else {
                    return None;
                }
            }
            // SAFETY: it is one that the device has filled in.
            if let done @ Some(_) = queue.fetched.take_usual(unsafe { &*next }) {
                queue.fetched.next = after;
                return done;
            }
            unusual();
            if queue.fetched.is_empty() {
                queue.fetched.set_count(1);
            }
        }
        // Moving the result field by field keeps it apart from the fast path's completion, which
        // can then stay out of memory.
        let Completion { tag, status, kind, qpn, length, immediate, invalidated, buffers, sender } =
            queue.next_of_any_kind()?;
        Some(Completion { tag, status, kind, qpn, length, immediate, invalidated, buffers, sender })
    }
}
