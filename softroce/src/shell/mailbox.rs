//! A queue with a descriptor that is readable while it holds anything.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use ibcm_sys::{Mutex, Private};
use rustix::event::{EventfdFlags, eventfd};

/// A descriptor that is readable from a ring until it is silenced.
pub struct Bell(Private<OwnedFd>);

impl Bell {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Private::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))?))
    }

    pub fn ring(&self) {
        let _fails_only_if_ringing = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn silence(&self) {
        let _fails_only_if_silent = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub struct Mailbox<T> {
    state: Mutex<State<T>>,
    pub bell: Bell,
}

struct State<T> {
    items: VecDeque<T>,
    is_ringing: bool,
    is_muted: bool,
}

impl<T> Mailbox<T> {
    pub fn new() -> io::Result<Self> {
        let state = State { items: VecDeque::with_capacity(4), is_ringing: false, is_muted: false };
        Ok(Self { state: Mutex::new(state), bell: Bell::new()? })
    }

    pub fn len(&self) -> usize {
        self.state.lock().items.len()
    }

    pub fn push(&self, item: T) {
        self.change(|items| items.push_back(item));
    }

    pub fn pop(&self) -> Option<T> {
        self.change(VecDeque::pop_front)
    }

    pub fn change<R>(&self, change: impl FnOnce(&mut VecDeque<T>) -> R) -> R {
        let state = &mut *self.state.lock();
        let result = change(&mut state.items);
        let should_ring = !state.items.is_empty() && (state.is_ringing || !state.is_muted);
        match (std::mem::replace(&mut state.is_ringing, should_ring), should_ring) {
            (false, true) => self.bell.ring(),
            (true, false) => self.bell.silence(),
            _ => {}
        }
        result
    }

    /// Rings for nothing that comes during `act`. If it returns true, the caller must pop.
    pub fn muted(&self, act: impl FnOnce()) -> bool {
        self.state.lock().is_muted = true;
        act();
        let mut state = self.state.lock();
        state.is_muted = false;
        !state.items.is_empty()
    }
}
