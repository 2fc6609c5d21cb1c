//! A lock on queues that several threads block on: those of a connection or a datagram socket.
//!
//! Only one thread, the sleeper, waits on the completion channel. The others wait on a condition
//! variable, which the sleeper notifies when it wakes.

use std::ops::{Deref, DerefMut};

use ibcm_datapath::Bell;
use ibcm_sys::{Condvar, Generation, Mutex, MutexGuard};

use crate::deadline::Deadline;
use crate::{Error, Result};

pub(crate) struct QueueLock<S> {
    /// The state, and whether a thread sleeps on the bell.
    inner: Mutex<(S, bool)>,
    changed: Condvar,
    bell: Bell,
    born: Generation,
}

/// One thread's access to the state, which it gives up while it sleeps.
pub(crate) struct QueueGuard<'a, S> {
    lock: &'a QueueLock<S>,
    guard: MutexGuard<'a, (S, bool)>,
    is_armed: bool,
}

impl<S> QueueLock<S> {
    pub fn new(state: S, bell: Bell) -> Self {
        Self {
            inner: Mutex::new((state, false)),
            changed: Condvar::new(),
            bell,
            born: Generation::current(),
        }
    }

    pub fn bell(&self) -> &Bell {
        &self.bell
    }

    /// Takes the lock. It fails in a child of `fork`, where a thread that is gone may hold it.
    pub fn lock(&self) -> Result<QueueGuard<'_, S>> {
        (!self.born.is_inherited())
            .then(|| QueueGuard { lock: self, guard: self.inner.lock(), is_armed: false })
            .ok_or_else(Error::stopped)
    }
}

impl<S> QueueGuard<'_, S> {
    /// Has the threads that wait for the sleeper look again.
    pub fn notify(&self) {
        self.lock.changed.notify_all();
    }

    /// Whether a thread sleeps on the bell.
    pub fn has_sleeper(&self) -> bool {
        self.guard.1
    }

    /// Wakes the sleeper, which in turn wakes the other threads.
    pub fn wake_sleeper(&self) {
        if self.guard.1 {
            self.lock.bell.ring();
        }
    }

    /// Arms the queue, or sleeps if the last call did that. Poll between any two calls.
    pub fn sleep(
        &mut self,
        deadline: Deadline,
        arm: impl FnOnce(&mut S) -> ibcm_datapath::Result<()>,
    ) -> Result<()> {
        let was_armed = std::mem::take(&mut self.is_armed);
        if self.guard.1 {
            self.lock.changed.wait(&mut self.guard, deadline.0);
        } else if was_armed {
            self.guard.1 = true;
            let woken = MutexGuard::unlocked(&mut self.guard, || self.lock.bell.wait(deadline.0));
            self.guard.1 = false;
            self.notify();
            woken?;
        } else {
            arm(self)?;
            self.is_armed = true;
        }
        Ok(())
    }
}

impl<S> Deref for QueueGuard<'_, S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.guard.0
    }
}

impl<S> DerefMut for QueueGuard<'_, S> {
    fn deref_mut(&mut self) -> &mut S {
        &mut self.guard.0
    }
}
