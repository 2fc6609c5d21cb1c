//! A lock-free slab of fixed size, for what is posted and comes back in any order: loans, and the
//! receives of a shared receive queue. One thread inserts, and any thread may take.

use super::sync::UnsafeCell;
use super::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use super::sync::atomic::{AtomicU32, AtomicU64};

const EMPTY: u64 = 0;
const BUSY: u64 = 1;
/// Marks a state that is a version.
const FULL: u64 = 1 << 63;

/// A slab in which each value has a version of 63 bits, so that a late `take` cannot get the next
/// value in the same entry.
pub(crate) struct AtomicSlab<V> {
    entries: Box<[Entry<V>]>,
    filled: AtomicU32,
}

struct Entry<V> {
    state: AtomicU64,
    value: UnsafeCell<Option<V>>,
}

// SAFETY: only whoever has made an entry `BUSY` touches its value, and values only move.
unsafe impl<V: Send> Sync for AtomicSlab<V> {}

impl<V> AtomicSlab<V> {
    pub fn new(count: u32) -> Self {
        let entry = |_| Entry { state: AtomicU64::new(EMPTY), value: UnsafeCell::new(None) };
        Self { entries: (0..count).map(entry).collect(), filled: AtomicU32::new(0) }
    }

    pub fn capacity(&self) -> u32 {
        self.entries.len() as u32
    }

    pub fn len(&self) -> u32 {
        self.filled.load(Acquire)
    }

    /// The next empty entry after `last`. Values mostly leave in order, so it is seldom far.
    #[inline]
    pub fn next_vacant(&self, last: u32) -> Option<u32> {
        if self.len() >= self.capacity() {
            return None;
        }
        let mut in_turn = (last + 1..self.capacity()).chain(0..self.capacity());
        in_turn.find(|&index| self.entries[index as usize].state.load(Relaxed) == EMPTY)
    }

    /// Fills the entry that `next_vacant` has returned. Only one thread may insert.
    #[inline]
    pub fn insert(&self, index: u32, version: u64, value: V) {
        let entry = &self.entries[index as usize];
        entry.state.compare_exchange(EMPTY, BUSY, Acquire, Relaxed).expect("the entry is vacant");
        // SAFETY: we have made the entry busy.
        entry.value.with_mut(|cell| unsafe { *cell = Some(value) });
        self.filled.fetch_add(1, Relaxed);
        entry.state.store(FULL | version, Release);
    }

    /// The version of an entry's value, if it has one.
    #[inline]
    pub fn version(&self, index: u32) -> Option<u64> {
        let state = self.entries.get(index as usize)?.state.load(Relaxed);
        (state & FULL != 0).then_some(state & !FULL)
    }

    /// Empties an entry, if its value still has this version.
    #[inline]
    pub fn take(&self, index: u32, version: u64) -> Option<V> {
        let entry = self.entries.get(index as usize)?;
        entry.state.compare_exchange(FULL | version, BUSY, Acquire, Relaxed).ok()?;
        // SAFETY: we have made the entry busy.
        let value = entry.value.with_mut(|cell| unsafe { (*cell).take() });
        entry.state.store(EMPTY, Release);
        self.filled.fetch_sub(1, Release);
        value
    }

    /// Empties every entry.
    pub fn take_all(&self) -> impl Iterator<Item = V> {
        (0..self.capacity()).filter_map(|index| self.take(index, self.version(index)?))
    }
}
