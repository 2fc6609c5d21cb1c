//! The completion queue: its entries, the queues that it serves, and the events that they send.
//!
//! Each queue pair reserves as many entries as it can have requests, so the device's queue cannot
//! overflow. The methods for polling and sleeping are in `polling.rs` and `waiting.rs`.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::{fmt, io};

use crossbeam_queue::SegQueue;
use ibcm_mad::Qpn;
use ibcm_sys::Private;
use slab::Slab;

use super::fetched::Fetched;
use super::{
    Bell, ConnectionEnd, EventSender, QueueEvent, QueueId, Synthetic, TrackedQp, TrackedSrq,
    WcStatus,
};
use crate::backend::status;
use crate::{Device, Error, Result};

/// A completion queue (`ibv_cq`), where the requests of one or many queue pairs end.
/// `T` is the tag that they are posted with.
///
/// Dropping it frees no posted buffer before that buffer's queue pair is destroyed.
///
/// ```
/// # use ibcm_datapath::*;
/// # use std::time::Duration;
/// # fn run(completions: &mut CompletionQueue<u32>) -> Result<()> {
/// while completions.wait(Duration::from_secs(1))? {
///     for done in completions.poll() {
///         println!("{}: {:?}, {} bytes", done.tag, done.status, done.length);
///     }
/// }
/// # Ok(())
/// # }
/// ```
#[doc(alias("ibv_cq", "cq", "ibv_destroy_cq"))]
pub struct CompletionQueue<T> {
    pub(super) fetched: Fetched<T>,
    pub(super) bell: Bell,
    entries: u32,
    free_entries: u32,
    /// The device's queue has this many more, one for the probe of each queue pair.
    probe_entries: u32,
    pub(super) qps: Slab<TrackedQp<T>>,
    pub(super) srqs: Slab<TrackedSrq<T>>,
    /// Each queue pair's index. A shared receive's completion names it by number only.
    pub(super) by_number: HashMap<Qpn, usize>,
    pub(super) synthetic: Synthetic<T>,
    /// Counts the queues that were added, so that a late completion does not match a newer queue
    /// with the same index.
    generation: u32,
    pub(super) events: Arc<SegQueue<QueueEvent>>,
    /// The event that is being processed, and how many completions from before it may still be
    /// unfetched.
    pub(super) event: Option<(QueueEvent, u32)>,
    /// The ends of connections that nobody has taken yet, with their causes, by the queue pair's
    /// index.
    pub(super) ends: BTreeMap<usize, Option<io::Error>>,
    /// Why the device could not be polled, until `arm` reports it.
    pub(super) failure: Option<io::Error>,
    /// Watches both of the bell's descriptors.
    pub(super) epoll: OnceLock<Private<OwnedFd>>,
    drops_on_worker: bool,
}

/// The entries for probes that a device can add to a queue of this size.
fn for_probes(device: &Device, entries: u32) -> u32 {
    entries.min(device.limits().completions.saturating_sub(entries))
}

impl<T> CompletionQueue<T> {
    /// Makes a queue for queue pairs whose send and receive depths add up to at most `entries`.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`] if `entries` is 0 or more than the device allows,
    /// [`Error::OutOfDescriptors`] if the process has none left, and [`Error::Device`] if the
    /// device refuses.
    #[doc(alias = "ibv_create_cq")]
    #[inline(never)]
    pub fn new(device: &Device, entries: u32) -> Result<Self> {
        let queue = Self::with_lazy_eventfd(device, entries)?;
        queue.bell.wakeup()?;
        Ok(queue)
    }

    /// Makes a queue as [`new`](Self::new) does, but saves a descriptor: its [`Bell`] gets its
    /// eventfd only when it is first waited on, or asked for its descriptors.
    ///
    /// # Errors
    ///
    /// It fails as [`new`](Self::new) does.
    #[inline(never)]
    pub fn with_lazy_eventfd(device: &Device, entries: u32) -> Result<Self> {
        let for_probes = for_probes(device, entries);
        Ok(Self::from_parts(Bell::new(device, entries + for_probes)?, entries, for_probes))
    }

    /// `bell` was made for both kinds of entries, and no other queue has it.
    pub(crate) fn from_parts(bell: Bell, entries: u32, probe_entries: u32) -> Self {
        Self {
            fetched: Fetched::new(&bell),
            bell,
            entries,
            free_entries: entries,
            probe_entries,
            qps: Slab::new(),
            srqs: Slab::new(),
            by_number: HashMap::new(),
            synthetic: Synthetic::new(),
            generation: 0,
            events: Arc::default(),
            event: None,
            ends: BTreeMap::new(),
            failure: None,
            epoll: OnceLock::new(),
            drops_on_worker: false,
        }
    }

    /// The device that it was made on.
    pub fn device(&self) -> &Device {
        self.bell.device()
    }

    /// What the depths of its queues may add up to.
    pub fn entries(&self) -> u32 {
        self.entries
    }

    /// How many of its entries no queue pair or shared receive queue has reserved.
    pub fn free_entries(&self) -> u32 {
        self.free_entries
    }

    /// Enlarges the queue to at least `entries`, and keeps every completion. Its queue pairs may be
    /// in use.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`] if `entries` is more than the device allows, [`Error::Unsupported`] if
    /// the device cannot resize a queue, and [`Error::Device`] if it refuses. The queue then keeps
    /// its size.
    #[doc(alias = "ibv_resize_cq")]
    pub fn grow(&mut self, entries: u32) -> Result<()> {
        if entries <= self.entries {
            return Ok(());
        }
        // A queue pair that has an entry for its probe must keep it.
        let probing = self.qps.iter().map(|(index, _)| index as u32 + 1).max().unwrap_or(0);
        let max = self.device().limits().completions - probing.min(self.probe_entries);
        Error::check_range("the size of a completion queue", entries.into(), 1, max)?;
        let (backend, for_probes) = (self.device().backend(), for_probes(self.device(), entries));
        // SAFETY: the bell keeps the queue alive.
        unsafe { backend.resize_completion_queue(self.bell.queue(), entries + for_probes) }
            .map_err(|cause| {
                Error::optional("completion queues that grow", "grow a completion queue", cause)
            })?;
        self.free_entries += entries - self.entries;
        (self.entries, self.probe_entries) = (entries, for_probes);
        Ok(())
    }

    /// Takes the end of a connection that has adopted one of its queue pairs, without waiting. Each
    /// end rings the [`bell`](Self::bell), and is given once, unless its queue pair is gone by
    /// then.
    ///
    /// Poll first: an end comes after the completions that were there before it. Flushed requests
    /// may still follow.
    pub fn next_end(&mut self) -> Option<ConnectionEnd> {
        if self.ends.is_empty() {
            self.find();
        }
        self.take_end()
    }

    /// Takes an end as [`next_end`](Self::next_end) does, but does not poll. It is for a caller
    /// whose poll has just found nothing.
    #[doc(hidden)]
    pub fn take_end(&mut self) -> Option<ConnectionEnd> {
        let (index, cause) = self.ends.pop_first()?;
        Some(ConnectionEnd { qpn: self.qps[index].qpn, cause })
    }

    /// A handle to sleep on, or wake, from any thread.
    pub fn bell(&self) -> Bell {
        self.bell.clone()
    }

    /// Leaves slow destruction to a worker thread. A poll would otherwise destroy a dropped queue
    /// pair, and deregister the memory of its loans.
    #[doc(hidden)]
    pub fn drop_on_worker(&mut self) {
        self.drops_on_worker = true;
    }

    /// Allots the ID of a queue pair or shared queue that can fill `needed` entries, if they are
    /// free.
    pub(crate) fn next_queue_id(&mut self, needed: u32, is_shared: bool) -> Result<QueueId> {
        if self.generation != 0 {
            // Frees the entries of queue pairs that have ended.
            self.find();
        }
        let index = if is_shared { self.srqs.vacant_key() } else { self.qps.vacant_key() };
        let free = if index < QueueId::MAX_INDEXES { self.free_entries } else { 0 };
        if needed > free {
            return Err(Error::CompletionQueueTooSmall { needed, free });
        }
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

    pub(crate) fn event_sender(&self) -> EventSender {
        EventSender { events: Arc::downgrade(&self.events), bell: self.bell() }
    }

    /// Takes one step with the oldest event, or gives `None` if it cannot now. Everything fetched
    /// has been handed out.
    #[cold]
    pub(super) fn process_event(&mut self) -> Option<()> {
        // In a child of `fork`, `pop` could wait for a thread of the parent that was adding an
        // event.
        if self.device().generation().is_inherited() {
            return None;
        }
        let most = self.entries + self.probe_entries;
        match self.event.take().or_else(|| Some((self.events.pop()?, most))) {
            None => {}
            Some((event, 0)) => self.apply_event(event),
            // The event waits until the device's queue is empty. A busy queue never is, but it held
            // at most `most` completions when the event came, so fetching that many is enough.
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
            QueueEvent::Abandoned(queue_pair) => self.dispose(queue_pair),
            QueueEvent::Ended(index, cause) => _ = self.ends.insert(index, cause),
            QueueEvent::Flushed(index) => {
                let qp = &self.qps[index];
                qp.loan_table.flush(qp.qpn, &mut self.synthetic);
            }
            QueueEvent::Revoked(index, loan_id) => {
                let qp = &self.qps[index];
                self.synthetic.extend(qp.loan_table.end(loan_id, qp.qpn, Ok(())));
            }
            QueueEvent::Destroyed(index) => {
                let mut qp = self.qps.remove(index);
                self.free_entries += qp.entries;
                self.ends.remove(&index);
                self.bell.monitor().end_probe(&qp.watch, status::SUCCESS);
                // Its number may be a newer queue pair's by now.
                if self.by_number.get(&qp.qpn) == Some(&index) {
                    self.by_number.remove(&qp.qpn);
                }
                // SAFETY: this event says that the queue pair is destroyed.
                unsafe { qp.flush(&mut self.synthetic) };
                if let Some((_, loan_table)) = qp.control.take() {
                    drop(qp);
                    self.dispose(loan_table);
                }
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

    /// Drops the value on a worker thread if `drop_on_worker` was called, and otherwise here.
    fn dispose(&self, slow_to_drop: Arc<dyn Send + Sync>) {
        if self.drops_on_worker {
            ibcm_sys::workers::submit(move || drop(slow_to_drop));
        }
    }
}

impl<T> fmt::Debug for CompletionQueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CompletionQueue({} entries, {} queue pairs)", self.entries, self.qps.len())
    }
}
