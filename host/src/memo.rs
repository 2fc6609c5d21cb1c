//! The kernel's answers, kept until it says that something has changed.

use std::collections::HashMap;
use std::hash::Hash;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::addr::{Change, ChangeWatch};
use ibcm_sys::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// Not every change is announced: a policy rule is not, nor a port's state on every device.
const LIFETIME: Duration = Duration::from_secs(1);
/// GID tables follow an announced change a little later.
const SETTLING: Duration = Duration::from_millis(500);
const MAX_ENTRIES: usize = 4096;

/// Since when nothing has changed. Clones share it. With no watch, nothing is ever kept.
#[derive(Clone)]
pub(crate) struct Calm(Option<Arc<(ChangeWatch, Mutex<Instant>)>>);

impl Calm {
    pub fn new(watch: Option<ChangeWatch>) -> Self {
        Self(watch.map(|watch| Arc::new((watch, Mutex::new(Instant::now())))))
    }

    pub fn is_watching(&self) -> bool {
        self.0.is_some()
    }

    /// While one is readable, [`take_changes`](Self::take_changes) has work.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.0.iter().flat_map(|shared| shared.0.descriptors())
    }

    pub fn take_changes(&self) -> Vec<Change> {
        // Before too, as nobody else can see the news once it is read.
        self.disturb();
        let changes = self.0.iter().flat_map(|shared| shared.0.take()).collect();
        self.disturb();
        changes
    }

    /// So that a call which follows a change knows of it, even before that is taken.
    pub fn look(&self) {
        let Some(shared) = &self.0 else { return };
        let mut watched =
            shared.0.descriptors().map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN));
        if poll(&mut watched, Some(&Timespec::default())) != Ok(0) {
            self.disturb();
        }
    }

    pub fn disturb(&self) {
        self.0.iter().for_each(|shared| *shared.1.lock() = Instant::now() + SETTLING);
    }

    fn vouches_for(&self, asked: Instant, now: Instant) -> bool {
        self.0.as_ref().is_some_and(|shared| *shared.1.lock() <= asked) && now < asked + LIFETIME
    }
}

pub(crate) struct Memo<K, V> {
    calm: Calm,
    entries: Mutex<HashMap<K, (Instant, V)>>,
}

impl<K: Eq + Hash, V: Clone> Memo<K, V> {
    pub fn new(calm: &Calm) -> Self {
        Self { calm: calm.clone(), entries: Mutex::default() }
    }

    /// It takes a system call, which shows any change that has been announced.
    pub fn recall_afresh(&self, key: &K) -> Option<V> {
        self.calm.look();
        self.recall(key, Instant::now())
    }

    fn recall(&self, key: &K, now: Instant) -> Option<V> {
        let entries = self.entries.lock();
        Some(entries.get(key).filter(|(asked, _)| self.calm.vouches_for(*asked, now))?.1.clone())
    }

    /// `asked` is a time before the kernel was asked.
    pub fn keep(&self, key: K, value: V, asked: Instant) {
        if self.calm.vouches_for(asked, asked) {
            let mut entries = self.entries.lock();
            (entries.len() >= MAX_ENTRIES).then(|| entries.clear());
            entries.insert(key, (asked, value));
        }
    }

    /// A failure is never kept.
    pub fn or_ask<E>(&self, key: K, ask: impl FnOnce() -> Result<V, E>) -> Result<V, E> {
        let now = Instant::now();
        match self.recall(&key, now) {
            Some(value) => Ok(value),
            None => ask().inspect(|value| self.keep(key, value.clone(), now)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_lasts_until_a_change_or_for_a_second_and_none_is_kept_while_things_settle() {
        let unwatched = Memo::new(&Calm::new(None));
        unwatched.keep(1, 'a', Instant::now());
        assert_eq!(unwatched.recall_afresh(&1), None);

        let calm = Calm::new(Some(ChangeWatch::open().unwrap()));
        let memo = Memo::new(&calm);
        let kept_for = |asked: Instant, age| {
            memo.entries.lock().clear();
            memo.keep(1, 'a', asked);
            memo.recall(&1, asked + age).is_some()
        };
        let start = Instant::now();
        assert!(!kept_for(start, LIFETIME));
        assert!(kept_for(start, LIFETIME / 2));
        calm.disturb();
        assert_eq!(memo.recall(&1, start), None);
        assert!(!kept_for(start + SETTLING / 2, Duration::ZERO));
        assert!(kept_for(Instant::now() + SETTLING, Duration::ZERO));
    }
}
