//! Completion queues. Each has a lock of its own, so that polling never waits for the engine.

use std::collections::VecDeque;
use std::io;

use ibcm_datapath::backend::WorkCompletion;
use ibcm_sys::Mutex;

type Notify = Box<dyn Fn() + Send + Sync>;

pub struct CompletionQueue {
    state: Mutex<State>,
    notify: Notify,
}

struct State {
    entries: VecDeque<WorkCompletion>,
    capacity: usize,
    armed: bool,
    overrun: bool,
}

impl CompletionQueue {
    pub fn new(capacity: usize, notify: Notify) -> Self {
        let entries = VecDeque::with_capacity(capacity);
        let state = State { entries, capacity, armed: false, overrun: false };
        Self { state: Mutex::new(state), notify }
    }

    pub fn grow(&self, capacity: usize) {
        let state = &mut *self.state.lock();
        state.capacity = state.capacity.max(capacity);
        state.entries.reserve_exact(state.capacity - state.entries.len());
    }

    pub fn push(&self, completion: WorkCompletion) {
        let mut state = self.state.lock();
        state.overrun |= state.entries.len() == state.capacity;
        if !state.overrun {
            state.entries.push_back(completion);
        }
        let armed = std::mem::take(&mut state.armed);
        drop(state);
        if armed {
            (self.notify)();
        }
    }

    pub fn arm(&self) {
        self.state.lock().armed = true;
    }

    pub fn is_armed(&self) -> bool {
        self.state.lock().armed
    }

    pub fn is_empty(&self) -> bool {
        self.state.lock().entries.is_empty()
    }

    /// After an overrun it gives what it had kept, and then fails for good.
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
