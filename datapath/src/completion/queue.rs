//! The completion queue: takes the device's completions, and hands back what they end.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

use crossbeam_queue::SegQueue;
use ibcm_mad::Qpn;
use slab::Slab;

use super::{
    Bell, Completion, Ended, Lane, Mailbox, Notice, Route, SharedRoute, Slot, Watch, WcStatus,
};
use crate::seam::{WorkCompletion, completion_flag, status};
use crate::{Device, Error, Result};

/// How many completions one call to the device fetches.
const FETCH: usize = 16;

/// Where the requests of one or many queue pairs end. `T` is the tag that they are posted with.
///
/// Dropping it frees no posted buffer before that buffer's queue pair is destroyed.
pub struct CompletionQueue<T> {
    bell: Bell,
    entries: u32,
    free_entries: u32,
    routes: Slab<Route<T>>,
    shared: Slab<SharedRoute<T>>,
    /// Each queue pair's route. A shared receive's completion names it by number only.
    by_number: HashMap<Qpn, usize>,
    ended: Ended<T>,
    generation: u32,
    fetched: Box<[WorkCompletion; FETCH]>,
    /// `fetched[cursor..end]` is still to be handed out.
    cursor: usize,
    end: usize,
    notices: Arc<SegQueue<Notice>>,
    /// The notice in hand, and how many completions from before it may still be unfetched.
    notice: Option<(Notice, u32)>,
    failure: Option<io::Error>,
    /// While there is one, everything is fetched through it.
    watch: Option<Arc<Watch>>,
}

/// Where the next completion comes from.
enum Source {
    /// `fetched[cursor]`, which the route with this index awaits.
    Fetched(usize),
    /// `fetched[cursor]`, for the shared receive queue with this index.
    Shared(usize),
    /// `ended`.
    Ended,
}

impl<T> CompletionQueue<T> {
    /// Makes a queue for queue pairs whose send and receive depths add up to at most `entries`.
    #[inline(never)]
    pub fn new(device: &Device, entries: u32) -> Result<Self> {
        let queue = Self::with_lazy_eventfd(device, entries)?;
        queue.bell.rings()?;
        Ok(queue)
    }

    /// Likewise, but it holds one descriptor and not two, until its [`Bell`] is first waited on or
    /// asked for both.
    #[inline(never)]
    pub fn with_lazy_eventfd(device: &Device, entries: u32) -> Result<Self> {
        Ok(Self::around(Bell::new(device, entries)?, entries))
    }

    /// `bell` was made for `entries`, and no other queue has it.
    pub(crate) fn around(bell: Bell, entries: u32) -> Self {
        Self {
            bell,
            entries,
            free_entries: entries,
            routes: Slab::new(),
            shared: Slab::new(),
            by_number: HashMap::new(),
            ended: Ended::new(),
            generation: 0,
            fetched: Box::default(),
            cursor: 0,
            end: 0,
            notices: Arc::default(),
            notice: None,
            failure: None,
            watch: None,
        }
    }

    /// The device that it was made on.
    pub fn device(&self) -> &Device {
        self.bell.device()
    }

    /// Yields completions until there are none, without waiting. Those that are not taken from
    /// the iterator stay queued. If the device fails, `arm` and `wait` say so.
    #[inline]
    pub fn poll(&mut self) -> Completions<'_, T> {
        Completions(self)
    }

    /// Asks for one notification on the [`bell`](Self::bell), at the next new completion.
    /// Poll afterwards, as those that are queued already give none.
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

    /// Gives the index of the next route, if `needed` entries are free for it.
    pub(crate) fn require_room(&mut self, needed: u32, is_shared: bool) -> Result<usize> {
        if self.generation != 0 {
            // Frees the entries of queue pairs that have ended.
            self.find();
        }
        let index = if is_shared { self.shared.vacant_key() } else { self.routes.vacant_key() };
        let free = if index < Lane::ROUTES { self.free_entries } else { 0 };
        if needed > free {
            return Err(Error::CompletionQueueTooSmall { needed, free });
        }
        Ok(index)
    }

    /// Finds the lane for a queue pair or shared queue that can fill `needed` entries, if they are free.
    pub(crate) fn next_lane(&mut self, needed: u32, is_shared: bool) -> Result<Lane> {
        let index = self.require_room(needed, is_shared)?;
        self.generation = self.generation.wrapping_add(1);
        let lane = Lane::new(index, self.generation);
        Ok(if is_shared { lane.shared() } else { lane })
    }

    /// Adds the route for the lane that `next_lane` has just given.
    pub(crate) fn add_route(&mut self, route: Route<T>) {
        self.free_entries -= route.entries;
        self.ended.reserve(route.ledger.count() as usize);
        self.by_number.insert(route.qpn, self.routes.insert(route));
    }

    /// Likewise.
    pub(crate) fn add_shared_route(&mut self, route: SharedRoute<T>) {
        self.free_entries -= route.slots.count();
        self.shared.insert(route);
    }

    /// Whether it has one queue pair, and nothing of any other queue.
    pub(crate) fn has_one_queue_pair(&self) -> bool {
        self.routes.len() == 1 && self.shared.is_empty() && self.ended.is_empty()
    }

    pub(crate) fn set_watch(&mut self, watch: &Arc<Watch>) {
        self.routes.iter_mut().for_each(|(_, route)| route.watch = Some(watch.clone()));
        self.watch = Some(watch.clone());
    }

    pub(crate) fn mailbox(&self) -> Mailbox {
        Mailbox { notices: Arc::downgrade(&self.notices), bell: self.bell() }
    }

    #[inline(always)]
    fn find(&mut self) -> Option<Source> {
        while self.ended.is_empty() {
            while self.cursor < self.end {
                let id = self.fetched[self.cursor].id;
                let index = Lane::of(id).index();
                if self.routes.get(index).is_some_and(|route| route.awaits(id)) {
                    return Some(Source::Fetched(index));
                }
                if self.shared.get(index).is_some_and(|route| route.lane == Lane::of(id)) {
                    return Some(Source::Shared(index));
                }
                self.cursor += 1;
            }
            if self.notice.is_some() || !self.notices.is_empty() {
                self.attend_to_notice();
            } else if self.fetch() == 0 {
                return None;
            }
        }
        Some(Source::Ended)
    }

    #[inline(never)]
    fn next_of_any_kind(&mut self) -> Option<Completion<T>> {
        loop {
            let completion = match self.find()? {
                Source::Fetched(index) => {
                    let (work, route) = (&self.fetched[self.cursor], &mut self.routes[index]);
                    self.cursor += usize::from(route.is_next(work.id));
                    // SAFETY: `find` has checked that the route awaits this completion.
                    unsafe { route.complete(work, &mut self.ended) }
                }
                Source::Shared(index) => self.complete_shared(index),
                Source::Ended => self.ended.pop_front(),
            };
            if completion.is_some() {
                return completion;
            }
        }
    }

    fn complete_shared(&mut self, index: usize) -> Option<Completion<T>> {
        let work = &self.fetched[self.cursor];
        self.cursor += 1;
        let slot = self.shared[index].slots.take(work.id as u32, SharedRoute::<T>::STAMP)?;
        let qpn = Qpn(work.qpn);
        match self.by_number.get(&qpn) {
            // A late flush may bear the number of a newer queue pair, whose loans must go on.
            _ if work.status != status::SUCCESS => slot.fail(qpn, WcStatus::from_code(work.status)),
            Some(&route) => self.routes[route].settle(slot, work, false, &mut self.ended),
            None => slot.succeed(qpn, work),
        }
    }

    #[inline]
    fn fetch(&mut self) -> usize {
        let count = if self.watch.is_some() {
            self.fetch_watched()
        } else {
            // SAFETY: the bell keeps the queue alive.
            unsafe { self.bell.device().backend().poll(self.bell.queue(), &mut *self.fetched) }
        };
        self.cursor = 0;
        self.end = count.unwrap_or_else(|cause| {
            self.failure = Some(cause);
            0
        });
        self.end
    }

    #[inline(never)]
    fn fetch_watched(&mut self) -> io::Result<usize> {
        let Some(watch) = &self.watch else { return Ok(0) };
        let count = watch.fetch(&self.bell, &mut *self.fetched);
        self.watch.take_if(|watch| !watch.needs_completions());
        count
    }

    /// Takes one step with the oldest notice. Everything fetched has been handed out.
    #[cold]
    fn attend_to_notice(&mut self) {
        match self.notice.take().or_else(|| Some((self.notices.pop()?, self.entries))) {
            None => {}
            Some((notice, 0)) => self.act_on(notice),
            // A busy queue is never empty, but it held at most `entries` when the notice came.
            Some((notice, earlier)) => {
                let count = self.fetch() as u32;
                let earlier = if count == 0 { 0 } else { earlier.saturating_sub(count) };
                self.notice = Some((notice, earlier));
            }
        }
    }

    fn act_on(&mut self, notice: Notice) {
        match notice {
            Notice::Abandoned(_) => {}
            Notice::Flushed(index) => {
                let route = &self.routes[index];
                route.ledger.flush(route.qpn, &mut self.ended);
            }
            Notice::Revoked(index, ticket) => {
                let route = &self.routes[index];
                self.ended.extend(route.ledger.end(ticket, route.qpn, Ok(())));
            }
            Notice::Destroyed(index) => {
                let route = self.routes.remove(index);
                self.free_entries += route.entries;
                // Its number may be a newer queue pair's by now.
                if self.by_number.get(&route.qpn) == Some(&index) {
                    self.by_number.remove(&route.qpn);
                }
                // SAFETY: this notice says that the queue pair is destroyed.
                unsafe { route.flush(&mut self.ended) };
            }
            Notice::SharedDestroyed(index) => {
                let slots = self.shared.remove(index).slots;
                self.free_entries += slots.count();
                self.ended.extend(
                    slots.take_all().filter_map(|slot| slot.fail(Qpn(0), WcStatus::Flushed)),
                );
            }
        }
    }
}

impl<T> fmt::Debug for CompletionQueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CompletionQueue({} entries, {} queue pairs)", self.entries, self.routes.len())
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
        let (work, route) = (&queue.fetched[queue.cursor], &mut queue.routes[index]);
        let is_usual = work.status == status::SUCCESS
            && work.flags & completion_flag::INVALIDATED == 0
            && route.on_ethernet.is_none();
        let slots = &mut route.queues[Lane::of(work.id).queue()];
        let absorb = |slot: &mut Slot<T>| (is_usual && slot.is_plain()).then(|| slot.absorb(work));
        // SAFETY: `find` has checked that the route awaits this completion, so the device took the
        // oldest request, and has finished with it.
        unsafe {
            let Some(carried) = slots.peek(absorb) else { return queue.next_of_any_kind() };
            queue.cursor += usize::from(slots.next_sequence() == work.id as u32);
            slots.pop()?.report(route.qpn, carried)
        }
    }
}
