//! Recent answers, for peers that ask again because the reply was lost.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use crate::answering::PeerName;
use crate::{Answer, Incoming};

/// Two of Linux's resends. Any longer, and a new lookup that looks the same may get a stale answer.
const LIFETIME: Duration = Duration::from_secs(10);
const CAPACITY: usize = 1024;

#[derive(Default)]
pub(crate) struct Memory {
    by_name: HashMap<PeerName, Kept>,
    by_age: BTreeMap<u64, PeerName>,
    count: u64,
}

struct Kept {
    lookup: Incoming,
    answer: Answer,
    expiry: Instant,
    number: u64,
}

impl Memory {
    pub fn keep(&mut self, now: Instant, lookup: Incoming, answer: Answer) {
        self.count += 1;
        let (name, number) = (lookup.name(), self.count);
        let kept = Kept { lookup, answer, expiry: now + LIFETIME, number };
        if let Some(replaced) = self.by_name.insert(name, kept) {
            self.by_age.remove(&replaced.number);
        }
        self.by_age.insert(number, name);
        if self.by_age.len() > CAPACITY
            && let Some((_, oldest)) = self.by_age.pop_first()
        {
            self.by_name.remove(&oldest);
        }
    }

    pub fn recall(&self, now: Instant, lookup: &Incoming) -> Option<Answer> {
        let kept = self.by_name.get(&lookup.name())?;
        (now < kept.expiry && lookup.repeats(&kept.lookup)).then(|| kept.answer.clone())
    }
}
