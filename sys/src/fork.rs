//! Detects that the process is a child of `fork`, and delays a fork during a few short steps.
//!
//! A child inherits our objects but not our threads. Handlers from `pthread_atfork` count the
//! forks, so that an object that keeps its `Generation` can tell that it was inherited.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU32};
use std::time::Duration;

const PAUSE: Duration = Duration::from_micros(100);

static FORKS: AtomicU32 = AtomicU32::new(0);
/// How many threads are inside [`without_fork`].
static BUSY: AtomicU32 = AtomicU32::new(0);
/// How many threads are forking, or waiting to.
static FORKING: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static IS_BUSY: Cell<bool> = const { Cell::new(false) };
}

/// How many forks lie between a process and the one that loaded us.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation(u32);

impl Generation {
    /// The generation of what may be used in any process.
    pub const ANY: Self = Self(u32::MAX);

    /// The generation of this process.
    pub fn current() -> Self {
        register_handlers();
        Self(FORKS.load(Relaxed))
    }

    /// Whether it is that of an ancestor.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 < FORKS.load(Relaxed)
    }

    /// Whether it is that of this process. [`ANY`](Self::ANY) never is.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }

    /// Whether it is that of a child.
    pub fn is_forked(self) -> bool {
        self.0 > 0
    }
}

/// Registers the fork handlers, once. It uses `pthread_once`, which starts over in a child, where
/// Rust's `Once` would wait for a thread that is gone.
fn register_handlers() {
    static mut ONCE: libc::pthread_once_t = libc::PTHREAD_ONCE_INIT;
    extern "C" fn register() {
        // SAFETY: the handlers are functions of ours, and the child's makes only system calls.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    }
    // SAFETY: only `pthread_once` touches the word.
    unsafe { libc::pthread_once(&raw mut ONCE, register) };
}

extern "C" fn before() {
    FORKING.fetch_add(1, SeqCst);
    while BUSY.load(SeqCst) > u32::from(IS_BUSY.get()) {
        std::thread::sleep(PAUSE);
    }
}

extern "C" fn in_parent() {
    FORKING.fetch_sub(1, SeqCst);
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    FORKING.store(0, SeqCst);
    BUSY.store(IS_BUSY.get().into(), SeqCst);
    crate::close_on_fork::close_all();
}

/// Runs a short step that no child may inherit half done. A `fork` on another thread waits for it.
pub fn without_fork<R>(step: impl FnOnce() -> R) -> R {
    struct Busy;
    impl Drop for Busy {
        fn drop(&mut self) {
            IS_BUSY.set(false);
            BUSY.fetch_sub(1, SeqCst);
        }
    }
    if IS_BUSY.get() {
        return step();
    }
    register_handlers();
    loop {
        BUSY.fetch_add(1, SeqCst);
        IS_BUSY.set(true);
        let busy = Busy;
        if FORKING.load(SeqCst) == 0 {
            return step();
        }
        drop(busy);
        std::thread::sleep(PAUSE);
    }
}

/// A static that each process initializes for itself. A child never drops the value that it
/// inherits.
pub struct PerProcess<T: Sync + 'static>(AtomicPtr<(Generation, T)>);

impl<T: Sync + Send> PerProcess<T> {
    /// One that is not made yet.
    #[expect(clippy::new_without_default, reason = "it is for statics")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    /// The value of this process. Threads that race may each `make` one, of which one is kept.
    pub fn get_or_init(&self, make: impl Fn() -> T) -> &'static T {
        loop {
            let seen = self.0.load(Acquire);
            // SAFETY: whatever has been stored is never freed.
            let stored = unsafe { seen.as_ref() };
            if let Some((_, own)) = stored.filter(|(generation, _)| !generation.is_inherited()) {
                return own;
            }
            let new = Box::into_raw(Box::new((Generation::current(), make())));
            if self.0.compare_exchange(seen, new, AcqRel, Acquire).is_err() {
                // SAFETY: nobody else has seen it.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}
