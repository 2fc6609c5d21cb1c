//! The pending address lookups of a `Neighbours`: who waits for each address, when to resend the
//! request, and when to give up. All waiters for one address share one lookup.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use ibcm_sys::{Timer, TimerHeap};

use super::LinkAddress;
use crate::addr::waiters::Waiters;

const FIRST_INTERVAL: Duration = Duration::from_millis(250);
const MAX_INTERVAL: Duration = Duration::from_secs(1);
/// The timeout runs for each waiter, so one that joins a lookup late waits as long as the first.
const TIMEOUT: Duration = Duration::from_millis(3500);
pub(super) const MAX_TARGETS: usize = 4096;
const MAX_WAITERS: usize = 65_536;

struct Lookup {
    source: IpAddr,
    interval: Duration,
    resend_timer: Option<Timer>,
}

pub(super) struct Lookups<W> {
    by_target: HashMap<IpAddr, Lookup>,
    resends: TimerHeap<IpAddr, Instant>,
    waiters: Waiters<IpAddr, W>,
    answers: VecDeque<(W, Option<LinkAddress>)>,
}

impl<W> Lookups<W> {
    pub fn new() -> Self {
        Self {
            by_target: HashMap::new(),
            resends: TimerHeap::default(),
            waiters: Waiters::new(),
            answers: VecDeque::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.by_target.is_empty()
    }

    pub fn contains(&self, target: IpAddr) -> bool {
        self.by_target.contains_key(&target)
    }

    /// Adds a waiter, and says whether that begins a lookup, whose first request is then due.
    pub fn wait(
        &mut self,
        now: Instant,
        [source, target]: [IpAddr; 2],
        deadline: Instant,
        waiter: W,
    ) -> bool {
        let begins = !self.contains(target);
        if self.waiters.len() >= MAX_WAITERS || begins && self.by_target.len() >= MAX_TARGETS {
            self.fail(waiter);
            return false;
        }
        if begins {
            let mut lookup = Lookup { source, interval: FIRST_INTERVAL, resend_timer: None };
            self.resends.set(&mut lookup.resend_timer, Some(now + FIRST_INTERVAL), target);
            self.by_target.insert(target, lookup);
        }
        self.waiters.insert(target, deadline.min(now + TIMEOUT), waiter);
        begins
    }

    pub fn fail(&mut self, waiter: W) {
        self.answers.push_back((waiter, None));
    }

    pub fn complete(&mut self, target: IpAddr, link: LinkAddress) {
        self.remove(target);
        for waiter in self.waiters.remove(target) {
            self.answers.push_back((waiter, Some(link)));
        }
    }

    pub fn poll_answer(&mut self) -> Option<(W, Option<LinkAddress>)> {
        self.answers.pop_front()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let resend = self.resends.first().map(|(at, _)| at);
        resend.into_iter().chain(self.waiters.next_deadline()).min()
    }

    pub fn expire(&mut self, now: Instant) {
        while let Some((target, waiter)) = self.waiters.pop_expired(now) {
            self.fail(waiter);
            if !self.waiters.contains(target) {
                self.remove(target);
            }
        }
    }

    /// The source and target of the next request that is due to be resent.
    pub fn poll_resend(&mut self, now: Instant) -> Option<[IpAddr; 2]> {
        let target = self.resends.due(now)?;
        let lookup = self.by_target.get_mut(&target).expect("a timer ends with its lookup");
        lookup.interval = MAX_INTERVAL.min(2 * lookup.interval);
        self.resends.set(&mut lookup.resend_timer, Some(now + lookup.interval), target);
        Some([lookup.source, target])
    }

    fn remove(&mut self, target: IpAddr) {
        if let Some(mut lookup) = self.by_target.remove(&target) {
            self.resends.stop(&mut lookup.resend_timer);
        }
    }
}
