//! The completion queue: takes the device's completions, and hands back what they end.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

use crossbeam_queue::SegQueue;
use slab::Slab;

use super::route::{Lane, Mailbox, Notice, Route};
use super::{Bell, Completion};
use crate::seam::WorkCompletion;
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
    generation: u32,
    fetched: Box<[WorkCompletion; FETCH]>,
    /// `fetched[cursor..end]` is still to be handed out.
    cursor: usize,
    end: usize,
    notices: Arc<SegQueue<Notice>>,
    /// The notice in hand, and how many completions from before it may still be unfetched.
    notice: Option<(Notice, u32)>,
    failure: Option<io::Error>,
}

/// Where the next completion comes from.
enum Source {
    /// `fetched[cursor]`, which the route with this index awaits.
    Fetched(usize),
    /// The route with this index, whose queue pair is destroyed.
    Leftover(usize),
}

impl<T> CompletionQueue<T> {
    /// Makes a queue for queue pairs whose send and receive depths add up to at most `entries`.
    pub fn new(device: &Device, entries: u32) -> Result<Self> {
        let most = device.limits().completions;
        Error::check_range("the size of a completion queue", entries.into(), 1, most)?;
        Ok(Self {
            bell: Bell::new(device, entries)?,
            entries,
            free_entries: entries,
            routes: Slab::new(),
            generation: 0,
            fetched: Box::default(),
            cursor: 0,
            end: 0,
            notices: Arc::default(),
            notice: None,
            failure: None,
        })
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
        // SAFETY: the bell keeps the queue alive.
        unsafe { self.device().backend().arm(self.bell.queue()) }
            .map_err(|cause| Error::system("arm a completion queue", cause))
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

    /// Finds the lane for a queue pair that can fill `needed` entries, if they are free.
    pub(crate) fn next_lane(&mut self, needed: u32) -> Result<Lane> {
        // Frees the entries of queue pairs that have ended.
        self.find();
        let index = self.routes.vacant_key();
        let free = if index < Lane::ROUTES { self.free_entries } else { 0 };
        if needed > free {
            return Err(Error::CompletionQueueTooSmall { needed, free });
        }
        self.generation = self.generation.wrapping_add(1);
        Ok(Lane::new(index, self.generation))
    }

    /// Adds the route for the lane that `next_lane` has just given.
    pub(crate) fn add_route(&mut self, route: Route<T>) {
        self.free_entries -= route.entries;
        self.routes.insert(route);
    }

    pub(crate) fn mailbox(&self) -> Mailbox {
        Mailbox { notices: Arc::downgrade(&self.notices), bell: self.bell() }
    }

    #[inline]
    fn find(&mut self) -> Option<Source> {
        loop {
            while self.cursor < self.end {
                let id = self.fetched[self.cursor].id;
                let index = Lane::of(id).index();
                if self.routes.get(index).is_some_and(|route| route.awaits(id)) {
                    return Some(Source::Fetched(index));
                }
                self.cursor += 1;
            }
            if self.notice.is_some() || !self.notices.is_empty() {
                if let Some(source) = self.attend_to_notice() {
                    return Some(source);
                }
            } else if self.fetch() == 0 {
                return None;
            }
        }
    }

    #[inline]
    fn fetch(&mut self) -> usize {
        let backend = self.bell.device().backend();
        // SAFETY: the bell keeps the queue alive.
        let count = unsafe { backend.poll(self.bell.queue(), &mut *self.fetched) };
        self.cursor = 0;
        self.end = count.unwrap_or_else(|cause| {
            self.failure = Some(cause);
            0
        });
        self.end
    }

    /// Takes one step with the oldest notice. Everything fetched has been handed out.
    #[cold]
    fn attend_to_notice(&mut self) -> Option<Source> {
        match self.notice.take().or_else(|| Some((self.notices.pop()?, self.entries)))? {
            (Notice::Abandoned(_), 0) => {}
            (Notice::Destroyed(index), 0) if self.routes[index].is_empty() => {
                self.free_entries += self.routes.remove(index).entries;
            }
            (Notice::Destroyed(index), 0) => {
                self.notice = Some((Notice::Destroyed(index), 0));
                return Some(Source::Leftover(index));
            }
            // A busy queue is never empty, but it held at most `entries` when the notice came.
            (notice, earlier) => {
                let count = self.fetch() as u32;
                let earlier = if count == 0 { 0 } else { earlier.saturating_sub(count) };
                self.notice = Some((notice, earlier));
            }
        }
        None
    }
}

impl<T> fmt::Debug for CompletionQueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CompletionQueue({} entries, {} queue pairs)", self.entries, self.routes.len())
    }
}

/// The completions that are ready, in each queue's order of posting.
#[derive(Debug)]
#[must_use = "nothing is polled until the iterator is used"]
pub struct Completions<'a, T>(&'a mut CompletionQueue<T>);

impl<T> Iterator for Completions<'_, T> {
    type Item = Completion<T>;

    #[inline]
    fn next(&mut self) -> Option<Completion<T>> {
        let queue = &mut *self.0;
        loop {
            let completion = match queue.find()? {
                Source::Fetched(index) => {
                    let (work, route) = (&queue.fetched[queue.cursor], &mut queue.routes[index]);
                    queue.cursor += usize::from(route.is_next(work.id));
                    // SAFETY: `find` has checked that the route awaits this completion.
                    unsafe { route.complete(work) }
                }
                // SAFETY: `find` has seen the notice of the queue pair's destruction.
                Source::Leftover(index) => unsafe { queue.routes[index].flush() },
            };
            if completion.is_some() {
                return completion;
            }
        }
    }
}
