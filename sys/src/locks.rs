//! A mutex and a condition variable, each of which waits on a futex of its own.
//!
//! parking_lot is not safe across `fork`: it keeps its waiters in one table for the whole process.
//! A child inherits entries that point into the stacks of threads that it does not have, and later
//! reuses those stacks.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

use rustix::thread::futex::{self, Flags};

const UNLOCKED: u32 = 0;
const LOCKED: u32 = 1;
const CONTENDED: u32 = 2;

/// A lock with no poisoning.
pub type Mutex<T> = lock_api::Mutex<Futex, T>;
/// The guard of a [`Mutex`].
pub type MutexGuard<'a, T> = lock_api::MutexGuard<'a, Futex, T>;

/// The word of a [`Mutex`].
pub struct Futex(AtomicU32);

/// Sleeps while `word` is `expected`, and may wake early. Returns false once the deadline has
/// passed.
fn sleep_on(word: &AtomicU32, expected: u32, deadline: Option<Instant>) -> bool {
    let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    let timeout = left.and_then(|left| left.try_into().ok());
    // Whatever ends the wait, the caller checks its condition again.
    let _ = futex::wait(word, Flags::PRIVATE, expected, timeout.as_ref());
    deadline.is_none_or(|deadline| Instant::now() < deadline)
}

impl Futex {
    #[cold]
    fn lock_contended(&self, deadline: Option<Instant>) -> bool {
        while self.0.swap(CONTENDED, Acquire) != UNLOCKED {
            if !sleep_on(&self.0, CONTENDED, deadline) {
                // The last unlock may have woken us and nobody else, so we try once more.
                return self.0.swap(CONTENDED, Acquire) == UNLOCKED;
            }
        }
        true
    }

    /// Yields until the word is taken. The waiter may have come and gone unseen, so there is a
    /// limit. It is a time, as on a busy machine each yield can last for a whole time slice.
    fn let_waiter_in(&self, mut yield_now: impl FnMut()) {
        let end = Instant::now() + Duration::from_micros(200);
        while self.0.load(Relaxed) == UNLOCKED {
            yield_now();
            if Instant::now() >= end {
                break;
            }
        }
    }
}

// SAFETY: only the thread that moves the word from UNLOCKED goes on, and only that one moves it
// back.
unsafe impl lock_api::RawMutex for Futex {
    const INIT: Self = Self(AtomicU32::new(UNLOCKED));
    type GuardMarker = lock_api::GuardNoSend;

    #[inline]
    fn lock(&self) {
        if !self.try_lock() {
            self.lock_contended(None);
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        self.0.compare_exchange(UNLOCKED, LOCKED, Acquire, Relaxed).is_ok()
    }

    #[inline]
    unsafe fn unlock(&self) {
        if self.0.swap(UNLOCKED, Release) == CONTENDED {
            let _ = futex::wake(&self.0, Flags::PRIVATE, 1);
        }
    }

    fn is_locked(&self) -> bool {
        self.0.load(Relaxed) != UNLOCKED
    }
}

// SAFETY: it frees the word as `unlock` does.
unsafe impl lock_api::RawMutexFair for Futex {
    /// Gives a waiter the time to take it, so that a thread that locks in a loop starves nobody.
    unsafe fn unlock_fair(&self) {
        if self.0.swap(UNLOCKED, Release) == CONTENDED
            && futex::wake(&self.0, Flags::PRIVATE, 1) == Ok(1)
        {
            self.let_waiter_in(std::thread::yield_now);
        }
    }
}

// SAFETY: it takes the word as `lock` does.
unsafe impl lock_api::RawMutexTimed for Futex {
    type Duration = Duration;
    type Instant = Instant;

    fn try_lock_for(&self, timeout: Duration) -> bool {
        lock_api::RawMutex::try_lock(self)
            || self.lock_contended(Instant::now().checked_add(timeout))
    }

    fn try_lock_until(&self, deadline: Instant) -> bool {
        lock_api::RawMutex::try_lock(self) || self.lock_contended(Some(deadline))
    }
}

/// A condition variable for a [`Mutex`]. With nobody waiting, a notification is no system call.
#[derive(Debug, Default)]
pub struct Condvar {
    sequence: AtomicU32,
    waiters: AtomicU32,
}

impl Condvar {
    /// One that nobody waits on.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether any thread waits. Under the lock, none can begin to.
    pub fn has_waiters(&self) -> bool {
        self.waiters.load(SeqCst) > 0
    }

    /// Wakes all that wait.
    pub fn notify_all(&self) {
        if self.has_waiters() {
            self.sequence.fetch_add(1, SeqCst);
            let _ = futex::wake(&self.sequence, Flags::PRIVATE, i32::MAX as u32);
        }
    }

    /// Gives the lock up until a notification or the deadline, or for no reason. Returns false
    /// once the deadline has passed.
    pub fn wait<T>(&self, guard: &mut MutexGuard<'_, T>, deadline: Option<Instant>) -> bool {
        self.waiters.fetch_add(1, SeqCst);
        let sequence = self.sequence.load(SeqCst);
        MutexGuard::unlocked(guard, || {
            let has_time = sleep_on(&self.sequence, sequence, deadline);
            self.waiters.fetch_sub(1, SeqCst);
            has_time
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_that_take_turns_lose_no_count_and_no_wake_up() {
        const THREADS: usize = 4;
        let (count, changed) = (Mutex::new(0), Condvar::new());
        std::thread::scope(|scope| {
            for index in 0..THREADS {
                let (count, changed) = (&count, &changed);
                scope.spawn(move || {
                    for _ in 0..2000 {
                        let mut count = count.lock();
                        while *count % THREADS != index {
                            changed.wait(&mut count, None);
                        }
                        *count += 1;
                        changed.notify_all();
                    }
                });
            }
        });
        assert_eq!(*count.lock(), THREADS * 2000);
    }

    #[test]
    fn a_fair_unlock_yields_only_once_on_a_busy_machine() {
        let mut yields = 0;
        Futex(AtomicU32::new(UNLOCKED)).let_waiter_in(|| {
            yields += 1;
            std::thread::sleep(Duration::from_millis(1));
        });
        assert_eq!(yields, 1);
    }

    #[test]
    fn a_wait_for_a_held_lock_or_for_nothing_ends_at_its_deadline() {
        let lock = Mutex::new(());
        let mut held = lock.lock();
        assert!(lock.try_lock_for(Duration::from_millis(1)).is_none());
        assert!(!Condvar::new().wait(&mut held, Some(Instant::now())));
        drop(held);
        assert!(lock.try_lock().is_some());
    }
}
