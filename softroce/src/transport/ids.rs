//! Allocates memory keys and queue pair numbers at random, so that a peer cannot guess them. A
//! freed number is not reused soon, so that a late packet does not reach a new object.

use std::collections::{BTreeSet, VecDeque};
use std::ops::RangeInclusive;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

/// A freed number becomes available again only after this many others have been freed.
const QUARANTINE: usize = 1 << 14;

pub struct IdAllocator {
    range: RangeInclusive<u32>,
    random: StdRng,
    /// The numbers that are in use or in quarantine. This is a tree, because constant insertion and
    /// removal would make a hash table double in size.
    unavailable: BTreeSet<u32>,
    retired: VecDeque<u32>,
}

impl IdAllocator {
    pub fn new(range: RangeInclusive<u32>, seeds: &mut StdRng) -> Self {
        let random = StdRng::from_rng(seeds);
        Self { range, random, unavailable: BTreeSet::new(), retired: VecDeque::new() }
    }

    /// Returns an unused number, or `None` if half the range is unavailable.
    pub fn take(&mut self) -> Option<u32> {
        while self.unavailable.len() < (self.range.end() - self.range.start()) as usize / 2 {
            let id = self.random.random_range(self.range.clone());
            if self.unavailable.insert(id) {
                return Some(id);
            }
        }
        None
    }

    /// A random byte, for the low bits of a key. It need not be unique.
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
