//! Caches the kernel's answers about routes, interfaces and GIDs, which saves netlink calls on each
//! connect.
//!
//! All caches of a host share one `CacheEpoch`, which the host advances when the kernel announces a
//! change. An entry also expires after a second.

use std::hash::Hash;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ibcm_sys::{Cache, Mutex};

/// How long an entry lives. The kernel does not announce every change that matters to us, and we do
/// not follow policy rules or qdiscs.
const LIFETIME: Duration = Duration::from_secs(1);
/// How long nothing is cached after a change. GID tables are updated a little after the
/// announcement.
const SETTLING: Duration = Duration::from_millis(500);
const MAX_ENTRIES: usize = 4096;

/// The time before which no answer of the kernel's counts. Clones share it.
#[derive(Clone)]
pub(crate) struct CacheEpoch(Arc<Mutex<Instant>>);

impl CacheEpoch {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Instant::now())))
    }

    /// Invalidates every cache, and keeps them empty until the change has settled.
    pub fn advance(&self) {
        *self.0.lock() = Instant::now() + SETTLING;
    }

    /// Invalidates every cache, for a change that is complete.
    pub fn expire(&self) {
        let mut epoch = self.0.lock();
        *epoch = Instant::now().max(*epoch);
    }
}

pub(crate) struct KernelCache<K: Eq + Hash, V> {
    epoch: CacheEpoch,
    /// Each with the time at which the kernel was asked.
    entries: Mutex<Cache<K, (Instant, V)>>,
}

impl<K: Eq + Hash, V: Clone> KernelCache<K, V> {
    pub fn new(epoch: &CacheEpoch) -> Self {
        Self { epoch: epoch.clone(), entries: Mutex::new(Cache::new(MAX_ENTRIES)) }
    }

    pub fn get(&self, now: Instant, key: &K) -> Option<V> {
        let (epoch, mut entries) = (*self.epoch.0.lock(), self.entries.lock());
        entries.get(now, key).filter(|(asked, _)| epoch <= *asked).map(|(_, value)| value.clone())
    }

    /// `asked` is a time before the kernel was asked.
    pub fn insert(&self, asked: Instant, key: K, value: V) {
        self.entries.lock().insert(key, (asked, value), asked + LIFETIME);
    }

    /// Returns the cached value, or calls `ask` and caches its result. An error is not cached.
    pub fn get_or_ask<E>(
        &self,
        now: Instant,
        key: K,
        ask: impl FnOnce() -> Result<V, E>,
    ) -> Result<V, E> {
        match self.get(now, &key) {
            Some(value) => Ok(value),
            None => ask().inspect(|value| self.insert(now, key, value.clone())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_lasts_until_a_change_or_for_a_second_and_none_is_kept_while_things_settle() {
        let epoch = CacheEpoch::new();
        let cache = KernelCache::new(&epoch);
        let kept_for = |asked: Instant, age| {
            cache.insert(asked, 1, 'a');
            cache.get(asked + age, &1).is_some()
        };
        let start = Instant::now();
        assert!(!kept_for(start, LIFETIME));
        assert!(kept_for(start, LIFETIME / 2));
        epoch.advance();
        assert_eq!(cache.get(start, &1), None);
        assert!(!kept_for(start + SETTLING / 2, Duration::ZERO));
        assert!(kept_for(Instant::now() + SETTLING, Duration::ZERO));
    }
}
