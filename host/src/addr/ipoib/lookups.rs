//! Who waits for which address, when to ask again and when to give up.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::LinkAddress;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// Counted for each waiter, so that one who joins a lookup late gets as many chances.
const PATIENCE: Duration = Duration::from_millis(3500);
pub(super) const MAX_TARGETS: usize = 4096;
const MAX_WAITERS: usize = 65_536;

/// When a waiter gives up, and its place in the order of arrival.
type Ticket = (Instant, u64);

struct Lookup<W> {
    source: IpAddr,
    pause: Duration,
    ask_at: Instant,
    waiters: BTreeMap<Ticket, W>,
}

pub(super) struct Lookups<W> {
    by_target: HashMap<IpAddr, Lookup<W>>,
    retries: BTreeSet<(Instant, IpAddr)>,
    expiries: BTreeMap<Ticket, IpAddr>,
    arrivals: u64,
    answers: VecDeque<(W, Option<LinkAddress>)>,
}

impl<W> Lookups<W> {
    pub fn new() -> Self {
        Self {
            by_target: HashMap::new(),
            retries: BTreeSet::new(),
            expiries: BTreeMap::new(),
            arrivals: 0,
            answers: VecDeque::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.by_target.is_empty()
    }

    pub fn wants(&self, target: IpAddr) -> bool {
        self.by_target.contains_key(&target)
    }

    /// Whether this begins a lookup, whose first request is then due.
    pub fn wait(
        &mut self,
        now: Instant,
        [source, target]: [IpAddr; 2],
        deadline: Instant,
        waiter: W,
    ) -> bool {
        let begins = !self.wants(target);
        if self.expiries.len() >= MAX_WAITERS || begins && self.by_target.len() >= MAX_TARGETS {
            self.refuse(waiter);
            return false;
        }
        let lookup = self.by_target.entry(target).or_insert_with(|| {
            let ask_at = now + FIRST_PAUSE;
            self.retries.insert((ask_at, target));
            Lookup { source, pause: FIRST_PAUSE, ask_at, waiters: BTreeMap::new() }
        });
        self.arrivals += 1;
        let ticket = (deadline.min(now + PATIENCE), self.arrivals);
        lookup.waiters.insert(ticket, waiter);
        self.expiries.insert(ticket, target);
        begins
    }

    pub fn refuse(&mut self, waiter: W) {
        self.answers.push_back((waiter, None));
    }

    pub fn found(&mut self, target: IpAddr, link: LinkAddress) {
        let Some(lookup) = self.by_target.remove(&target) else { return };
        self.retries.remove(&(lookup.ask_at, target));
        for (ticket, waiter) in lookup.waiters {
            self.expiries.remove(&ticket);
            self.answers.push_back((waiter, Some(link)));
        }
    }

    pub fn poll_answer(&mut self) -> Option<(W, Option<LinkAddress>)> {
        self.answers.pop_front()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let retry = self.retries.first().map(|&(at, _)| at);
        let expiry = self.expiries.keys().next().map(|&(at, _)| at);
        retry.into_iter().chain(expiry).min()
    }

    pub fn expire(&mut self, now: Instant) {
        while let Some(first) = self.expiries.first_entry().filter(|first| first.key().0 <= now) {
            let (ticket, target) = first.remove_entry();
            let lookup = self.by_target.get_mut(&target).expect("a ticket has a lookup");
            self.answers.extend(lookup.waiters.remove(&ticket).map(|waiter| (waiter, None)));
            if lookup.waiters.is_empty() {
                self.retries.remove(&(lookup.ask_at, target));
                self.by_target.remove(&target);
            }
        }
    }

    /// The source and target of a request that is due again.
    pub fn poll_retry(&mut self, now: Instant) -> Option<[IpAddr; 2]> {
        let &(due, target) = self.retries.first().filter(|(due, _)| *due <= now)?;
        self.retries.remove(&(due, target));
        let lookup = self.by_target.get_mut(&target).expect("a retry has a lookup");
        lookup.pause = LONGEST_PAUSE.min(2 * lookup.pause);
        lookup.ask_at = now + lookup.pause;
        self.retries.insert((lookup.ask_at, target));
        Some([lookup.source, target])
    }
}
