//! Matches the completions of one send queue with the calls that wait for them, be they threads or
//! tasks. Connections that copy and datagram sockets both keep a `Tracker` under their queue lock.

use std::task::Waker;

use foldhash::HashMap;

/// Numbers the calls, and keeps each outcome of type `O` until its caller takes it. Calls are
/// posted in the order of their numbers, and so complete in that order.
pub(crate) struct Tracker<O> {
    /// Has an entry for each call whose caller still waits.
    calls: HashMap<u64, Call<O>>,
    last_number: u64,
    last_posted: u64,
    last_completed: u64,
    /// The tasks whose calls have ended, to be woken once the lock is given up.
    pub woken: Vec<Waker>,
}

struct Call<O> {
    waker: Option<Waker>,
    outcome: Option<O>,
}

impl<O> Default for Tracker<O> {
    fn default() -> Self {
        let (calls, last_number, last_posted, last_completed, woken) = Default::default();
        Self { calls, last_number, last_posted, last_completed, woken }
    }
}

impl<O> Tracker<O> {
    /// Gives a new call its number. Its caller must [`forget`](Self::forget) it in the end.
    pub fn begin(&mut self) -> u64 {
        self.last_number += 1;
        self.calls.insert(self.last_number, Call { waker: None, outcome: None });
        self.last_number
    }

    /// Has `post` post a call's request, with its number as the tag.
    pub fn post<E>(&mut self, number: u64, post: impl FnOnce() -> Result<(), E>) -> Result<(), E> {
        post().map(|()| self.last_posted = number)
    }

    /// Ends a call whose request has completed.
    pub fn complete(&mut self, number: u64, outcome: O) {
        self.last_completed = number;
        self.end(number, outcome);
    }

    /// Ends a call. If its caller has gone, the outcome is dropped.
    pub fn end(&mut self, number: u64, outcome: O) {
        if let Some(call) = self.calls.get_mut(&number) {
            call.outcome = Some(outcome);
            self.woken.extend(call.waker.take());
        }
    }

    /// A call's outcome, if it has ended. If not, a task leaves its waker.
    pub fn take(&mut self, number: u64, waker: Option<&Waker>) -> Option<O> {
        let call = self.calls.get_mut(&number)?;
        if call.outcome.is_none() {
            call.waker = waker.cloned();
        }
        call.outcome.take()
    }

    /// Forgets a call whose caller has gone. A request that has been posted goes on. The waker is
    /// returned because dropping it may need the lock.
    pub fn forget(&mut self, number: u64) -> Option<Waker> {
        self.calls.remove(&number)?.waker
    }

    /// The number of the latest call that has been posted.
    pub fn last_posted(&self) -> u64 {
        self.last_posted
    }

    /// Whether every posted request up to this number has completed.
    pub fn has_completed(&self, number: u64) -> bool {
        self.last_completed >= number
    }
}

#[cfg(feature = "tokio")]
impl<O> Tracker<O> {
    /// Whether no caller waits.
    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    /// Takes the waker of every task, ended or not.
    pub fn take_wakers(&mut self) -> Vec<Waker> {
        let waiting = self.calls.values_mut().filter_map(|call| call.waker.take());
        waiting.chain(self.woken.drain(..)).collect()
    }
}
