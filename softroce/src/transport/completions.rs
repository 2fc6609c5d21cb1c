//! Completion queues, which the transport fills and the program polls. Each has a lock of its own,
//! so that polling never waits for the engine's lock. As in Linux's `rxe_cq_post`, an armed queue
//! notifies once, and a full queue reports an overrun.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use ibcm_datapath::backend::{WorkCompletion, status};
use ibcm_mad::Qpn;
use ibcm_sys::Mutex;

/// What a completion queue tells its owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CqEvent {
    /// A completion that the queue was armed for has arrived.
    Completion,
    /// The queue was full, and takes no more completions.
    Overrun,
}

/// Which completions cause a notification. If a queue is armed both ways, `Any` wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Arm {
    /// A failure, or the receive of a message that its sender marked as solicited.
    Solicited,
    Any,
}

type Notify = Box<dyn Fn(CqEvent) + Send + Sync>;

pub struct CompletionQueue {
    state: Mutex<State>,
    notify: Notify,
}

struct State {
    entries: VecDeque<WorkCompletion>,
    capacity: usize,
    armed: Option<Arm>,
    overrun: bool,
}

impl CompletionQueue {
    pub fn new(capacity: usize, notify: Notify) -> Self {
        let entries = VecDeque::with_capacity(capacity);
        let state = State { entries, capacity, armed: None, overrun: false };
        Self { state: Mutex::new(state), notify }
    }

    /// Changes the capacity. Fails with `EINVAL` if more than `capacity` completions are waiting.
    pub fn resize(&self, capacity: usize) -> io::Result<()> {
        let state = &mut *self.state.lock();
        let room = capacity.checked_sub(state.entries.len()).ok_or(rustix::io::Errno::INVAL)?;
        state.capacity = capacity;
        state.entries.reserve_exact(room);
        Ok(())
    }

    pub fn push(&self, completion: WorkCompletion, is_solicited: bool) {
        let mut state = self.state.lock();
        let overruns = !state.overrun && state.entries.len() == state.capacity;
        state.overrun |= overruns;
        if !state.overrun {
            state.entries.push_back(completion);
        }
        let is_urgent = is_solicited || overruns || completion.status != status::SUCCESS;
        let notifies = state.armed.take_if(|arm| *arm == Arm::Any || is_urgent).is_some();
        drop(state);
        if overruns {
            (self.notify)(CqEvent::Overrun);
        }
        if notifies {
            (self.notify)(CqEvent::Completion);
        }
    }

    pub fn arm(&self, arm: Arm) {
        let armed = &mut self.state.lock().armed;
        *armed = Some(arm).max(*armed);
    }

    /// Removes the completions of one queue pair.
    pub fn discard(&self, qpn: Qpn) {
        self.state.lock().entries.retain(|entry| entry.qpn != qpn.0);
    }

    pub fn is_armed(&self) -> bool {
        self.state.lock().armed.is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.state.lock().entries.is_empty()
    }

    /// Moves completions to `into`, and returns how many. After an overrun it returns the
    /// completions that had fitted, and then fails on every call.
    pub fn poll(&self, into: &mut [WorkCompletion]) -> io::Result<usize> {
        let mut state = self.state.lock();
        if state.overrun && state.entries.is_empty() {
            return Err(io::Error::other("the completion queue overran; make it larger"));
        }
        let count = into.len().min(state.entries.len());
        into.iter_mut().zip(state.entries.drain(..count)).for_each(|(slot, entry)| *slot = entry);
        Ok(count)
    }
}

/// Where the sends, or the receives, of one queue pair complete.
pub struct Completions {
    pub qpn: Qpn,
    pub queue: Arc<CompletionQueue>,
}

impl Completions {
    pub fn complete(&self, completion: WorkCompletion, is_solicited: bool) {
        self.queue.push(WorkCompletion { qpn: self.qpn.0, ..completion }, is_solicited);
    }

    pub fn fail(&self, id: u64, status: u32) {
        self.complete(WorkCompletion { id, status, ..WorkCompletion::default() }, false);
    }
}
