//! A queue with a descriptor that is readable while it holds anything.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use ibcm_process::{Mutex, Private};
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
    items: Mutex<VecDeque<T>>,
    pub bell: Bell,
}

impl<T> Mailbox<T> {
    pub fn new() -> io::Result<Self> {
        Ok(Self { items: Mutex::new(VecDeque::with_capacity(4)), bell: Bell::new()? })
    }

    pub fn len(&self) -> usize {
        self.items.lock().len()
    }

    pub fn push(&self, item: T) {
        self.change(|items| items.push_back(item));
    }

    pub fn pop(&self) -> Option<T> {
        self.change(VecDeque::pop_front)
    }

    pub fn change<R>(&self, change: impl FnOnce(&mut VecDeque<T>) -> R) -> R {
        let mut items = self.items.lock();
        let was_empty = items.is_empty();
        let result = change(&mut items);
        match (was_empty, items.is_empty()) {
            (true, false) => self.bell.ring(),
            (false, true) => self.bell.silence(),
            _ => {}
        }
        result
    }
}
