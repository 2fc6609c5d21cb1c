//! A thread's [`Waker`], which reaches it whether it sleeps on a futex or on a [`Poller`]. Blocking
//! calls and idle workers sleep this way.
//!
//! `std::thread::park` cannot wait on a poller, and cannot be used in a C program's exit handlers.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::task::{Wake, Waker};
use std::time::Duration;

use rustix::thread::futex::{self, Flags};

use crate::locks::Mutex;
use crate::poller::{Poller, Ready};
use crate::wakeup::timespec;

const AWAKE: u32 = 0;
const PARKED: u32 = 1;
const POLLING: u32 = 2;
const WOKEN: u32 = 3;

#[derive(Default)]
struct Shared {
    state: AtomicU32,
    /// Present while the thread is polling.
    poller: Mutex<Option<Arc<Poller>>>,
}

impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        match self.state.swap(WOKEN, AcqRel) {
            PARKED => _ = futex::wake(&self.state, Flags::PRIVATE, 1),
            POLLING => {
                let poller = self.poller.lock().clone();
                poller.iter().for_each(|poller| poller.wake_caller());
            }
            _ => {}
        }
    }
}

/// Puts one thread to sleep. A sleep may end early, so look again at what is awaited.
pub struct Parker {
    shared: Arc<Shared>,
    waker: Waker,
}

impl Parker {
    fn new() -> Self {
        let shared = Arc::<Shared>::default();
        Self { waker: shared.clone().into(), shared }
    }

    /// Calls `wait` with this thread's parker.
    pub fn with<R>(mut wait: impl FnMut(&Self) -> R) -> R {
        thread_local!(static OWN: Parker = Parker::new());
        // An exit handler runs after the thread's locals are gone.
        OWN.try_with(&mut wait).unwrap_or_else(|_| wait(&Self::new()))
    }

    /// The waker that ends the thread's sleep, or its next one if it is awake.
    pub fn waker(&self) -> &Waker {
        &self.waker
    }

    /// Drops a wake-up that has come already, for a thread that is about to look anyway.
    pub fn forget_wake_up(&self) {
        self.shared.state.swap(AWAKE, AcqRel);
    }

    /// Sleeps until it is woken, or for `timeout`.
    pub fn park(&self, timeout: Option<Duration>) {
        if self.enter(PARKED) {
            let timeout = timeout.and_then(timespec);
            let _ = futex::wait(&self.shared.state, Flags::PRIVATE, PARKED, timeout.as_ref());
        }
        self.shared.state.swap(AWAKE, AcqRel);
    }

    /// Sleeps until it is woken, `timeout` has passed, or there is input for callers, which it adds
    /// to `ready`. Only one thread at a time may do so on a poller.
    pub fn poll(&self, poller: &Arc<Poller>, timeout: Option<Duration>, ready: &mut Vec<Ready>) {
        *self.shared.poller.lock() = Some(poller.clone());
        if self.enter(POLLING) {
            poller.wait_as_caller(timeout, ready);
        }
        self.shared.state.swap(AWAKE, AcqRel);
        *self.shared.poller.lock() = None;
    }

    fn enter(&self, sleep: u32) -> bool {
        self.shared.state.compare_exchange(AWAKE, sleep, AcqRel, Acquire).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wakeup::Wakeup;

    #[test]
    fn a_wake_up_is_never_lost_in_either_kind_of_sleep() {
        let (poller, turn) = (Arc::new(Poller::new().unwrap()), AtomicU32::new(0));
        Parker::with(|parker| {
            for round in 1..=2000 {
                std::thread::scope(|scope| {
                    scope.spawn(|| {
                        turn.swap(round, AcqRel);
                        parker.waker().wake_by_ref();
                    });
                    while turn.load(Acquire) != round {
                        match round % 2 {
                            0 => parker.park(None),
                            _ => parker.poll(&poller, None, &mut Vec::new()),
                        }
                    }
                });
            }
        });
        assert_eq!(turn.into_inner(), 2000);
    }

    #[test]
    fn input_reaches_a_caller_and_with_none_the_background_thread() {
        let (poller, input) = (Arc::new(Poller::new().unwrap()), Wakeup::new().unwrap());
        poller.watch_for_callers(&input, 7).unwrap();
        input.raise();
        let (mut background, mut caller) = (Vec::new(), Vec::new());
        assert_eq!(poller.wait(None, &mut background).unwrap(), crate::Woken::SharedInput);
        Parker::new().poll(&poller, None, &mut caller);
        assert_eq!([background, caller].map(|ready| ready[0].token), [7, 7]);
        poller.wake();
        assert_eq!(poller.wait(None, &mut Vec::new()).unwrap(), crate::Woken::Other);
    }
}
