//! The one cache type: bounded in size, with a time of expiry for each entry. Callers pass the time
//! in, so state machines that read no clock can use it.

use std::hash::Hash;
use std::time::Instant;

use lru::LruCache;

/// When it is full, the entry that was used longest ago makes room. It reads no clock.
#[derive(Debug)]
pub struct Cache<K: Hash + Eq, V> {
    entries: LruCache<K, (Instant, V)>,
    capacity: usize,
}

impl<K: Hash + Eq, V> Cache<K, V> {
    /// An empty cache for `capacity` entries. It takes memory only as it fills.
    pub fn new(capacity: usize) -> Self {
        Self { entries: LruCache::unbounded(), capacity }
    }

    /// The value for `key`, unless it has expired.
    #[inline]
    pub fn get(&mut self, now: Instant, key: &K) -> Option<&V> {
        self.entries.get(key).filter(|(expires, _)| now < *expires).map(|(_, value)| value)
    }

    /// The value for `key`, unless it has expired. This does not count as a use.
    pub fn peek(&self, now: Instant, key: &K) -> Option<&V> {
        self.entries.peek(key).filter(|(expires, _)| now < *expires).map(|(_, value)| value)
    }

    /// Keeps a value until `expires`, in place of any other for that key.
    pub fn insert(&mut self, key: K, value: V, expires: Instant) {
        self.entries.put(key, (expires, value));
        if self.entries.len() > self.capacity {
            self.entries.pop_lru();
        }
    }

    /// Takes a value out, expired or not.
    pub fn remove(&mut self, key: &K) -> Option<V> {
        self.entries.pop(key).map(|(_, value)| value)
    }

    /// Drops the entries that `is_outdated` picks. It looks at them all.
    pub fn remove_where(&mut self, mut is_outdated: impl FnMut(&K, &V) -> bool)
    where
        K: Clone,
    {
        let outdated = self.entries.iter().filter(|(key, (_, value))| is_outdated(key, value));
        for key in outdated.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            self.entries.pop(&key);
        }
    }

    /// Drops every entry.
    pub fn clear(&mut self) {
        self.entries.clear();
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn an_entry_lasts_until_it_expires_or_is_the_least_recently_used_of_a_full_cache() {
        let (mut cache, now) = (Cache::new(2), Instant::now());
        let later = now + Duration::from_secs(1);
        cache.insert('a', 1, later);
        cache.insert('b', 2, later);
        assert_eq!(cache.get(now, &'a'), Some(&1));
        cache.insert('c', 3, later);
        let kept = ['a', 'b', 'c'].map(|key| cache.get(now, &key).copied());
        assert_eq!(kept, [Some(1), None, Some(3)]);
        assert_eq!(cache.get(later, &'a'), None);
    }

    #[test]
    fn a_peek_keeps_no_entry_longer_and_a_removal_takes_only_what_it_picks() {
        let (mut cache, now) = (Cache::new(2), Instant::now());
        let later = now + Duration::from_secs(1);
        cache.insert('a', 1, later);
        cache.insert('b', 2, later);
        assert_eq!([now, later].map(|at| cache.peek(at, &'a')), [Some(&1), None]);
        cache.insert('c', 3, later);
        cache.remove_where(|_, &value| value == 3);
        assert_eq!(['a', 'b', 'c'].map(|key| cache.peek(now, &key)), [None, Some(&2), None]);
    }
}
