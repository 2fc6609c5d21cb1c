//! A binary heap of deadlines, any of which can be cancelled. Each state machine keeps its timers
//! in one, and each timer's owner keeps an `Option<Timer>`.
//!
//! Most timers are set later than all others and cancelled soon after, which takes constant time.

use std::num::NonZero;

use crate::clock::Nanos;

/// Names a timer until it is cancelled.
#[derive(Clone, Copy)]
pub struct Timer(NonZero<u32>);

impl Timer {
    /// The timer's slot. The handle stores its complement, so that an `Option<Timer>` is no larger.
    fn slot(self) -> u32 {
        !self.0.get()
    }
}

#[derive(Clone, Copy)]
struct Entry<At> {
    at: At,
    slot: u32,
}

/// Timers, each with a `T` that says what it is for. `At` is the kind of time.
#[derive(Clone)]
pub struct TimerHeap<T, At = Nanos> {
    heap: Vec<Entry<At>>,
    /// Each timer's index in the heap, and what it is for.
    slots: Vec<(u32, T)>,
    free: Vec<u32>,
}

impl<T, At> Default for TimerHeap<T, At> {
    fn default() -> Self {
        Self { heap: Vec::new(), slots: Vec::new(), free: Vec::new() }
    }
}

impl<T: Copy, At: Copy + Ord> TimerHeap<T, At> {
    /// The earliest timer: its time, and what it is for.
    pub fn first(&self) -> Option<(At, T)> {
        self.heap.first().map(|entry| (entry.at, self.slots[entry.slot as usize].1))
    }

    /// The time of the earliest timer.
    #[inline]
    pub fn next_time(&self) -> Option<At> {
        self.heap.first().map(|entry| entry.at)
    }

    /// What the earliest timer is for, if it is due by `now`. It stays set until its owner moves or
    /// stops it.
    pub fn due(&self, now: At) -> Option<T> {
        self.first().filter(|&(at, _)| at <= now).map(|(_, purpose)| purpose)
    }

    /// How many timers are set.
    pub fn len(&self) -> usize {
        self.heap.len()
    }

    /// Whether no timer is set.
    pub fn is_empty(&self) -> bool {
        self.heap.is_empty()
    }

    /// When a timer is due.
    pub fn time(&self, timer: Timer) -> At {
        self.heap[self.slots[timer.slot() as usize].0 as usize].at
    }

    /// Sets, moves or with `None` cancels the timer that its owner keeps in `kept`.
    #[inline]
    pub fn set(&mut self, kept: &mut Option<Timer>, at: Option<At>, purpose: T) {
        self.stop(kept);
        *kept = at.map(|at| self.add(at, purpose));
    }

    /// Cancels the timer that its owner keeps in `kept`, if that is set.
    #[inline]
    pub fn stop(&mut self, kept: &mut Option<Timer>) {
        if let Some(timer) = kept.take() {
            self.cancel(timer.slot());
        }
    }

    fn add(&mut self, at: At, purpose: T) -> Timer {
        let slot = self.free.pop().unwrap_or(self.slots.len() as u32);
        match self.slots.get_mut(slot as usize) {
            Some(reused) => reused.1 = purpose,
            None => self.slots.push((0, purpose)),
        }
        let entry = Entry { at, slot };
        self.heap.push(entry);
        self.sift_up(self.heap.len() - 1, entry);
        Timer(NonZero::new(!slot).expect("there are fewer than 2³² timers"))
    }

    fn cancel(&mut self, slot: u32) {
        let mut hole = self.slots[slot as usize].0 as usize;
        self.free.push(slot);
        let last = self.heap.pop().expect("the timer is set");
        if hole < self.heap.len() {
            // The last entry is usually among the latest, so the hole sinks to the bottom before
            // that entry fills it.
            while let Some([left, right]) = self.heap.get(2 * hole + 1..2 * hole + 3) {
                let child = 2 * hole + 1 + usize::from(right.at < left.at);
                self.put(hole, self.heap[child]);
                hole = child;
            }
            if let Some(&only) = self.heap.get(2 * hole + 1) {
                self.put(hole, only);
                hole = 2 * hole + 1;
            }
            self.sift_up(hole, last);
        } else if self.heap.is_empty() && self.slots.len() > 1024 {
            *self = Self::default();
        }
    }

    fn sift_up(&mut self, mut hole: usize, entry: Entry<At>) {
        while hole > 0 && entry.at < self.heap[(hole - 1) / 2].at {
            self.put(hole, self.heap[(hole - 1) / 2]);
            hole = (hole - 1) / 2;
        }
        self.put(hole, entry);
    }

    fn put(&mut self, index: usize, entry: Entry<At>) {
        self.heap[index] = entry;
        self.slots[entry.slot as usize].0 = index as u32;
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_first_is_the_earliest_however_they_are_moved(
            changes in vec((0..40usize, proptest::option::of(0..100u64)), 0..400),
        ) {
            let (mut timers, mut kept, mut times) = (TimerHeap::<_>::default(), [None; 40], [None; 40]);
            for (owner, at) in changes {
                timers.set(&mut kept[owner], at, owner);
                times[owner] = at;
                prop_assert_eq!(kept.map(|timer| timer.map(|timer| timers.time(timer))), times);
                let earliest = times.into_iter().flatten().min();
                prop_assert_eq!(timers.first().map(|(at, _)| at), earliest);
                prop_assert_eq!(timers.first().and_then(|(_, owner)| times[owner]), earliest);
                prop_assert_eq!(timers.due(50).is_some(), earliest.is_some_and(|at| at <= 50));
                prop_assert_eq!(timers.len(), times.iter().flatten().count());
            }
        }
    }
}
