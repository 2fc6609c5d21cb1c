//! Keys and queue pair numbers that a peer cannot guess.

use std::collections::{BTreeSet, VecDeque};
use std::ops::RangeInclusive;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

/// A number comes back only after this many others were given up.
const QUARANTINE: usize = 1 << 14;

pub struct IdAllocator {
    range: RangeInclusive<u32>,
    random: StdRng,
    /// A hash table would double under the churn.
    unavailable: BTreeSet<u32>,
    retired: VecDeque<u32>,
}

impl IdAllocator {
    pub fn new(range: RangeInclusive<u32>, seeds: &mut StdRng) -> Self {
        let random = StdRng::from_rng(seeds);
        Self { range, random, unavailable: BTreeSet::new(), retired: VecDeque::new() }
    }

    /// A fresh number, unless half of them are gone.
    pub fn take(&mut self) -> Option<u32> {
        while self.unavailable.len() < (self.range.end() - self.range.start()) as usize / 2 {
            let id = self.random.random_range(self.range.clone());
            if self.unavailable.insert(id) {
                return Some(id);
            }
        }
        None
    }

    /// A byte that is as hard to guess, and may repeat.
    pub fn salt(&mut self) -> u8 {
        self.random.random()
    }

    pub fn retire(&mut self, id: u32) {
        if self.retired.len() == QUARANTINE
            && let Some(oldest) = self.retired.pop_front()
        {
            self.unavailable.remove(&oldest);
        }
        self.retired.push_back(id);
    }
}
