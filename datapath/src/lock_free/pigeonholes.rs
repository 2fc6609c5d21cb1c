//! Numbered places for what is posted and comes back in any order.

use super::sync::UnsafeCell;
use super::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use super::sync::atomic::{AtomicU32, AtomicU64};

const EMPTY: u64 = 0;
const BUSY: u64 = 1;
/// Marks a state that is a stamp.
const FULL: u64 = 1 << 63;

/// Each value has a stamp of 63 bits, by which a late taker tells it from its successor.
pub(crate) struct Pigeonholes<V> {
    holes: Box<[Hole<V>]>,
    filled: AtomicU32,
}

struct Hole<V> {
    state: AtomicU64,
    value: UnsafeCell<Option<V>>,
}

// SAFETY: only whoever has made a hole `BUSY` touches its value, and values only move.
unsafe impl<V: Send> Sync for Pigeonholes<V> {}

impl<V> Pigeonholes<V> {
    pub fn new(count: u32) -> Self {
        let hole = |_| Hole { state: AtomicU64::new(EMPTY), value: UnsafeCell::new(None) };
        Self { holes: (0..count).map(hole).collect(), filled: AtomicU32::new(0) }
    }

    pub fn count(&self) -> u32 {
        self.holes.len() as u32
    }

    pub fn filled(&self) -> u32 {
        self.filled.load(Acquire)
    }

    /// The next empty hole after `last`. Values mostly leave in order, so it is seldom far.
    #[inline]
    pub fn vacancy(&self, last: u32) -> Option<u32> {
        if self.filled() >= self.count() {
            return None;
        }
        let mut in_turn = (last + 1..self.count()).chain(0..self.count());
        in_turn.find(|&index| self.holes[index as usize].state.load(Relaxed) == EMPTY)
    }

    /// Fills a hole that `vacancy` has named to the one thread that fills.
    #[inline]
    pub fn put(&self, index: u32, stamp: u64, value: V) {
        let hole = &self.holes[index as usize];
        hole.state.compare_exchange(EMPTY, BUSY, Acquire, Relaxed).expect("the hole is vacant");
        // SAFETY: we have made the hole busy.
        hole.value.with_mut(|place| unsafe { *place = Some(value) });
        self.filled.fetch_add(1, Relaxed);
        hole.state.store(FULL | stamp, Release);
    }

    /// The stamp of a hole's value, if it has one.
    #[inline]
    pub fn stamp(&self, index: u32) -> Option<u64> {
        let state = self.holes.get(index as usize)?.state.load(Relaxed);
        (state & FULL != 0).then_some(state & !FULL)
    }

    /// Empties a hole, if its value still has this stamp.
    #[inline]
    pub fn take(&self, index: u32, stamp: u64) -> Option<V> {
        let hole = self.holes.get(index as usize)?;
        hole.state.compare_exchange(FULL | stamp, BUSY, Acquire, Relaxed).ok()?;
        // SAFETY: we have made the hole busy.
        let value = hole.value.with_mut(|place| unsafe { (*place).take() });
        hole.state.store(EMPTY, Release);
        self.filled.fetch_sub(1, Release);
        value
    }

    /// Empties every hole.
    pub fn take_all(&self) -> impl Iterator<Item = V> {
        (0..self.count()).filter_map(|index| self.take(index, self.stamp(index)?))
    }
}
