//! The completion queue: takes the device's completions, and hands back what they end.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

use crossbeam_queue::SegQueue;
use ibcm_mad::Qpn;
use slab::Slab;

use super::{
    Bell, Completion, CqMonitor, EventSender, PROBE, QueueEvent, QueueId, Slot, Synthetic,
    TrackedQp, TrackedSrq, WcStatus,
};
use crate::backend::{WorkCompletion, completion_flag, status};
use crate::{Device, Error, Result};

/// How many completions one call to the device fetches.
const FETCH: usize = 16;

/// A completion queue (`ibv_cq`), where the requests of one or many queue pairs end.
/// `T` is the tag that they are posted with.
///
/// Dropping it frees no posted buffer before that buffer's queue pair is destroyed.
#[doc(alias("ibv_cq", "cq"))]
pub struct CompletionQueue<T> {
    bell: Bell,
    entries: u32,
    free_entries: u32,
    /// The device's queue has this many more, one for the probe of each queue pair.
    probe_entries: u32,
    qps: Slab<TrackedQp<T>>,
    srqs: Slab<TrackedSrq<T>>,
    /// Each queue pair's index. A shared receive's completion names it by number only.
    by_number: HashMap<Qpn, usize>,
    synthetic: Synthetic<T>,
    generation: u32,
    fetched: Box<[WorkCompletion; FETCH]>,
    /// `fetched[cursor..end]` is still to be handed out.
    cursor: usize,
    end: usize,
    events: Arc<SegQueue<QueueEvent>>,
    /// The event that is being processed, and how many completions from before it may still be
    /// unfetched.
    event: Option<(QueueEvent, u32)>,
    failure: Option<io::Error>,
    monitor: Arc<CqMonitor>,
}

/// Where the next completion comes from.
enum Source {
    /// `fetched[cursor]`, which the queue pair with this index awaits.
    Fetched(usize),
    /// `fetched[cursor]`, for the shared receive queue with this index.
    Shared(usize),
    /// `synthetic`.
    Synthetic,
}

impl<T> CompletionQueue<T> {
    /// Makes a queue for queue pairs whose send and receive depths add up to at most `entries`.
    #[doc(alias = "ibv_create_cq")]
    #[inline(never)]
    pub fn new(device: &Device, entries: u32) -> Result<Self> {
        let queue = Self::with_lazy_eventfd(device, entries)?;
        queue.bell.wakeup()?;
        Ok(queue)
    }

    /// Makes a queue as [`new`](Self::new) does, but with one descriptor and not two until its
    /// [`Bell`] is first waited on or asked for both.
    #[inline(never)]
    pub fn with_lazy_eventfd(device: &Device, entries: u32) -> Result<Self> {
        let for_probes = entries.min(device.limits().completions.saturating_sub(entries));
        Ok(Self::from_parts(Bell::new(device, entries + for_probes)?, entries, for_probes))
    }

    /// `bell` was made for both kinds of entries, and no other queue has it.
    pub(crate) fn from_parts(bell: Bell, entries: u32, probe_entries: u32) -> Self {
        Self {
            bell,
            entries,
            free_entries: entries,
            probe_entries,
            qps: Slab::new(),
            srqs: Slab::new(),
            by_number: HashMap::new(),
            synthetic: Synthetic::new(),
            generation: 0,
            fetched: Box::default(),
            cursor: 0,
            end: 0,
            events: Arc::default(),
            event: None,
            failure: None,
            monitor: Arc::new(CqMonitor::new()),
        }
    }

    /// The device that it was made on.
    pub fn device(&self) -> &Device {
        self.bell.device()
    }

    /// Yields completions until there are none, without waiting. Those that are not taken from
    /// the iterator stay queued. If the device fails, `arm` and `wait` say so.
    #[doc(alias = "ibv_poll_cq")]
    #[inline]
    pub fn poll(&mut self) -> Completions<'_, T> {
        Completions(self)
    }

    /// Asks for one notification on the [`bell`](Self::bell), at the next new completion.
    /// Poll afterwards, as those that are queued already give none.
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&mut self) -> Result<()> {
        if let Some(cause) = self.failure.take() {
            return Err(Error::system("poll a completion queue", cause));
        }
        self.bell.arm()
    }

    /// Sleeps until `poll` has a completion, and returns false if the timeout came first.
    /// It takes a `Duration`, or `None` for no limit. It consumes rings, and sleeps on.
    pub fn wait(&mut self, timeout: impl Into<Option<Duration>>) -> Result<bool> {
        let deadline = timeout.into().and_then(|timeout| Instant::now().checked_add(timeout));
        while self.find().is_none() {
            self.arm()?;
            if self.find().is_some() {
                break;
            }
            self.bell.wait(deadline)?;
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Ok(self.find().is_some());
            }
        }
        Ok(true)
    }

    /// A handle to sleep on, or wake, from any thread.
    pub fn bell(&self) -> Bell {
        self.bell.clone()
    }

    /// Gives the index of the next queue pair or shared queue, if `needed` entries are free for it.
    pub(crate) fn require_room(&mut self, needed: u32, is_shared: bool) -> Result<usize> {
        if self.generation != 0 {
            // Frees the entries of queue pairs that have ended.
            self.find();
        }
        let index = if is_shared { self.srqs.vacant_key() } else { self.qps.vacant_key() };
        let free = if index < QueueId::MAX_INDEXES { self.free_entries } else { 0 };
        if needed > free {
            return Err(Error::CompletionQueueTooSmall { needed, free });
        }
        Ok(index)
    }

    /// Allots the ID of a queue pair or shared queue that can fill `needed` entries, if they are
    /// free.
    pub(crate) fn next_queue_id(&mut self, needed: u32, is_shared: bool) -> Result<QueueId> {
        let index = self.require_room(needed, is_shared)?;
        self.generation = self.generation.wrapping_add(1);
        let queue_id = QueueId::new(index, self.generation);
        Ok(if is_shared { queue_id.shared() } else { queue_id })
    }

    /// Adds the queue pair with the ID that `next_queue_id` has just given.
    pub(crate) fn add_qp(&mut self, qp: TrackedQp<T>) {
        self.free_entries -= qp.entries;
        self.synthetic.reserve(qp.loan_table.count() as usize);
        self.by_number.insert(qp.qpn, self.qps.insert(qp));
    }

    /// Adds the shared receive queue with the ID that `next_queue_id` has just given.
    pub(crate) fn add_srq(&mut self, srq: TrackedSrq<T>) {
        self.free_entries -= srq.slots.capacity();
        self.srqs.insert(srq);
    }

    /// Whether it has one queue pair, and nothing of any other queue.
    pub(crate) fn has_one_queue_pair(&self) -> bool {
        self.qps.len() == 1 && self.srqs.is_empty() && self.synthetic.is_empty()
    }

    /// Whether the queue pair with this index has an entry for its probe.
    pub(crate) fn has_probe_entry(&self, index: usize) -> bool {
        index < self.probe_entries as usize
    }

    pub(crate) fn monitor(&self) -> Arc<CqMonitor> {
        self.monitor.clone()
    }

    pub(crate) fn event_sender(&self) -> EventSender {
        EventSender { events: Arc::downgrade(&self.events), bell: self.bell() }
    }

    #[inline(always)]
    fn find(&mut self) -> Option<Source> {
        while self.synthetic.is_empty() {
            while self.cursor < self.end {
                let id = self.fetched[self.cursor].id;
                let index = QueueId::from_wr_id(id).index();
                if self.qps.get(index).is_some_and(|qp| qp.awaits(id)) {
                    return Some(Source::Fetched(index));
                }
                if self.srqs.get(index).is_some_and(|srq| srq.queue_id == QueueId::from_wr_id(id)) {
                    return Some(Source::Shared(index));
                }
                self.skip_fetched();
            }
            if self.event.is_some() || !self.events.is_empty() {
                self.process_event()?;
            } else if self.fetch()? == 0 {
                return None;
            }
        }
        Some(Source::Synthetic)
    }

    #[inline(never)]
    fn next_of_any_kind(&mut self) -> Option<Completion<T>> {
        loop {
            let completion = match self.find()? {
                Source::Fetched(index) => {
                    let (work, qp) = (&self.fetched[self.cursor], &mut self.qps[index]);
                    self.cursor += usize::from(qp.is_next(work.id));
                    // SAFETY: `find` has checked that the queue pair awaits this completion.
                    unsafe { qp.complete(work, &mut self.synthetic) }
                }
                Source::Shared(index) => self.complete_shared(index),
                Source::Synthetic => self.synthetic.pop_front(),
            };
            if completion.is_some() {
                return completion;
            }
        }
    }

    fn complete_shared(&mut self, index: usize) -> Option<Completion<T>> {
        let work = &self.fetched[self.cursor];
        self.cursor += 1;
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

    /// Passes over a completion that ends no request of ours, such as a probe's.
    #[cold]
    fn skip_fetched(&mut self) {
        let work = &self.fetched[self.cursor];
        self.cursor += 1;
        if let Some(&index) = self.by_number.get(&Qpn(work.qpn)).filter(|_| work.id == PROBE) {
            self.qps[index].watch.end_probe(work.status);
        }
    }

    /// Gives `None` if the device cannot be polled just now.
    #[inline]
    fn fetch(&mut self) -> Option<usize> {
        let count = self.monitor.fetch(&self.bell, &mut *self.fetched)?;
        self.cursor = 0;
        self.end = count.unwrap_or_else(|cause| {
            self.failure = Some(cause);
            0
        });
        if self.end > 1 && self.fetched[1..self.end].iter().any(|work| work.id == PROBE) {
            self.end_probes();
        }
        Some(self.end)
    }

    /// The owner may never poll as far as these, and no probe is sent until the last has ended.
    #[cold]
    fn end_probes(&mut self) {
        for work in self.fetched[..self.end].iter_mut().filter(|work| work.id == PROBE) {
            if let Some(&index) = self.by_number.get(&Qpn(std::mem::replace(&mut work.qpn, !0))) {
                self.qps[index].watch.end_probe(work.status);
            }
        }
    }

    /// Takes one step with the oldest event, or gives `None` if it cannot now. Everything fetched
    /// has been handed out.
    #[cold]
    fn process_event(&mut self) -> Option<()> {
        // A thread that a child of `fork` lacks may have been adding one, and `pop` would wait.
        if self.device().generation().is_inherited() {
            return None;
        }
        let most = self.entries + self.probe_entries;
        match self.event.take().or_else(|| Some((self.events.pop()?, most))) {
            None => {}
            Some((event, 0)) => self.apply_event(event),
            // A busy queue is never empty, but it held at most that many when the event came.
            Some((event, earlier)) => {
                let count = self.fetch().map(|count| count as u32);
                let left = count.map_or(earlier, |count| earlier.saturating_sub(count));
                self.event = Some((event, if count == Some(0) { 0 } else { left }));
                count?;
            }
        }
        Some(())
    }

    fn apply_event(&mut self, event: QueueEvent) {
        match event {
            QueueEvent::Abandoned(_) => {}
            QueueEvent::Flushed(index) => {
                let qp = &self.qps[index];
                qp.loan_table.flush(qp.qpn, &mut self.synthetic);
            }
            QueueEvent::Revoked(index, loan_id) => {
                let qp = &self.qps[index];
                self.synthetic.extend(qp.loan_table.end(loan_id, qp.qpn, Ok(())));
            }
            QueueEvent::Destroyed(index) => {
                let qp = self.qps.remove(index);
                self.free_entries += qp.entries;
                // Its number may be a newer queue pair's by now.
                if self.by_number.get(&qp.qpn) == Some(&index) {
                    self.by_number.remove(&qp.qpn);
                }
                // SAFETY: this event says that the queue pair is destroyed.
                unsafe { qp.flush(&mut self.synthetic) };
            }
            QueueEvent::SharedDestroyed(index) => {
                let slots = self.srqs.remove(index).slots;
                self.free_entries += slots.capacity();
                self.synthetic.extend(
                    slots.take_all().filter_map(|slot| slot.fail(Qpn(0), WcStatus::Flushed)),
                );
            }
        }
    }
}

impl<T> fmt::Debug for CompletionQueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CompletionQueue({} entries, {} queue pairs)", self.entries, self.qps.len())
    }
}

/// The completions that are ready, in each queue's order of posting. Loans, and the receives of a
/// shared queue, end in any order.
#[derive(Debug)]
#[must_use = "nothing is polled until the iterator is used"]
pub struct Completions<'a, T>(&'a mut CompletionQueue<T>);

impl<T> Iterator for Completions<'_, T> {
    type Item = Completion<T>;

    /// A completion is large, so the usual kind is built where the caller wants it.
    #[inline]
    fn next(&mut self) -> Option<Completion<T>> {
        let queue = &mut *self.0;
        let Source::Fetched(index) = queue.find()? else { return queue.next_of_any_kind() };
        let (work, qp) = (&queue.fetched[queue.cursor], &mut queue.qps[index]);
        let is_usual = work.status == status::SUCCESS
            && work.flags & completion_flag::INVALIDATED == 0
            && qp.on_ethernet.is_none();
        let slots = &mut qp.queues[QueueId::from_wr_id(work.id).queue()];
        let record_receive =
            |slot: &mut Slot<T>| (is_usual && slot.is_plain()).then(|| slot.record_receive(work));
        // SAFETY: `find` has checked that the queue pair awaits this completion, so the device took
        // the oldest request, and has finished with it.
        unsafe {
            let Some(info) = slots.peek(record_receive) else { return queue.next_of_any_kind() };
            queue.cursor += usize::from(slots.next_sequence() == work.id as u32);
            qp.watch.note_success(QueueId::from_wr_id(work.id).queue() == 1);
            slots.pop()?.into_completion(qp.qpn, info)
        }
    }
}
