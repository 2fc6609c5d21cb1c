//! A binary heap of deadlines, any of which can be cancelled.
//!
//! Most are set later than all others, and cancelled soon after, which takes a constant time.

use crate::clock::Nanos;

/// Names an alarm until it is cancelled.
#[derive(Clone, Copy)]
pub(crate) struct Alarm(u32);

#[derive(Clone, Copy)]
struct Entry {
    at: Nanos,
    slot: u32,
}

#[derive(Clone)]
pub(crate) struct Alarms<T> {
    heap: Vec<Entry>,
    /// Each alarm's place in the heap, and what it is for.
    slots: Vec<(u32, T)>,
    free: Vec<u32>,
}

impl<T> Default for Alarms<T> {
    fn default() -> Self {
        Self { heap: Vec::new(), slots: Vec::new(), free: Vec::new() }
    }
}

impl<T: Copy> Alarms<T> {
    pub fn first(&self) -> Option<(Nanos, T)> {
        self.heap.first().map(|entry| (entry.at, self.slots[entry.slot as usize].1))
    }

    pub fn time(&self, Alarm(slot): Alarm) -> Nanos {
        self.heap[self.slots[slot as usize].0 as usize].at
    }

    /// Sets, moves or with `None` cancels the alarm that its owner keeps in `kept`.
    #[inline]
    pub fn set(&mut self, kept: &mut Option<Alarm>, at: Option<Nanos>, purpose: T) {
        if let Some(old) = kept.take() {
            self.cancel(old);
        }
        *kept = at.map(|at| self.add(at, purpose));
    }

    fn add(&mut self, at: Nanos, purpose: T) -> Alarm {
        let slot = self.free.pop().unwrap_or(self.slots.len() as u32);
        match self.slots.get_mut(slot as usize) {
            Some(reused) => reused.1 = purpose,
            None => self.slots.push((0, purpose)),
        }
        let entry = Entry { at, slot };
        self.heap.push(entry);
        self.raise(self.heap.len() - 1, entry);
        Alarm(slot)
    }

    fn cancel(&mut self, Alarm(slot): Alarm) {
        let mut hole = self.slots[slot as usize].0 as usize;
        self.free.push(slot);
        let last = self.heap.pop().expect("the alarm is set");
        if hole < self.heap.len() {
            // The last is mostly late, so the hole sinks to the bottom before that is put into it.
            while let Some([left, right]) = self.heap.get(2 * hole + 1..2 * hole + 3) {
                let child = 2 * hole + 1 + usize::from(right.at < left.at);
                self.put(hole, self.heap[child]);
                hole = child;
            }
            if let Some(&only) = self.heap.get(2 * hole + 1) {
                self.put(hole, only);
                hole = 2 * hole + 1;
            }
            self.raise(hole, last);
        } else if self.heap.is_empty() && self.slots.len() > 1024 {
            *self = Self::default();
        }
    }

    fn raise(&mut self, mut hole: usize, entry: Entry) {
        while hole > 0 && entry.at < self.heap[(hole - 1) / 2].at {
            self.put(hole, self.heap[(hole - 1) / 2]);
            hole = (hole - 1) / 2;
        }
        self.put(hole, entry);
    }

    fn put(&mut self, place: usize, entry: Entry) {
        self.heap[place] = entry;
        self.slots[entry.slot as usize].0 = place as u32;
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
            let (mut alarms, mut kept, mut times) = (Alarms::default(), [None; 40], [None; 40]);
            for (owner, at) in changes {
                alarms.set(&mut kept[owner], at, owner);
                times[owner] = at;
                prop_assert_eq!(kept.map(|alarm| alarm.map(|alarm| alarms.time(alarm))), times);
                let earliest = times.into_iter().flatten().min();
                prop_assert_eq!(alarms.first().map(|(at, _)| at), earliest);
                prop_assert_eq!(alarms.first().and_then(|(_, owner)| times[owner]), earliest);
            }
        }
    }
}
