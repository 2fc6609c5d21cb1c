//! A queue with a descriptor that is readable while the queue is not empty. The device uses it for
//! received MADs, asynchronous events and completion channels.

use std::collections::VecDeque;
use std::io;

use ibcm_sys::{Mutex, Wakeup};

pub struct EventQueue<T> {
    state: Mutex<State<T>>,
    pub wakeup: Wakeup,
}

struct State<T> {
    items: VecDeque<T>,
    is_raised: bool,
    is_muted: bool,
}

impl<T> EventQueue<T> {
    pub fn new() -> io::Result<Self> {
        let state = State { items: VecDeque::with_capacity(4), is_raised: false, is_muted: false };
        Ok(Self { state: Mutex::new(state), wakeup: Wakeup::new()? })
    }

    pub fn len(&self) -> usize {
        self.state.lock().items.len()
    }

    pub fn push(&self, item: T) {
        self.change(|items| items.push_back(item));
    }

    /// Pushes, and wakes an edge-triggered watcher even if the descriptor is readable already.
    pub fn push_with_edge(&self, item: T) {
        let state = &mut *self.state.lock();
        state.items.push_back(item);
        if !state.is_muted {
            state.is_raised = true;
            self.wakeup.raise();
        }
    }

    pub fn pop(&self) -> Option<T> {
        self.change(VecDeque::pop_front)
    }

    pub fn change<R>(&self, change: impl FnOnce(&mut VecDeque<T>) -> R) -> R {
        let state = &mut *self.state.lock();
        let result = change(&mut state.items);
        let should_raise = !state.items.is_empty() && (state.is_raised || !state.is_muted);
        match (std::mem::replace(&mut state.is_raised, should_raise), should_raise) {
            (false, true) => self.wakeup.raise(),
            (true, false) => self.wakeup.clear(),
            _ => {}
        }
        result
    }

    /// Runs `act` without making the descriptor readable for what it pushes, which saves system
    /// calls. Returns whether the queue holds anything. If so, the caller must pop it.
    pub fn muted(&self, act: impl FnOnce()) -> bool {
        self.state.lock().is_muted = true;
        act();
        let mut state = self.state.lock();
        state.is_muted = false;
        !state.items.is_empty()
    }
}
