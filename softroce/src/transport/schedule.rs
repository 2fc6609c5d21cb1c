//! Decides which RC queue pair sends next, and whose timer is due next. The queue pairs to one peer
//! take turns in that peer's congestion window. `Transport` calls `update` after each change to a
//! queue pair, so that only those with work are listed.
//!
//! Queued entries are never searched for and removed, and a running timer is only ever moved to an
//! earlier time. A stale entry or timer does nothing when its turn comes.

use std::collections::{HashMap, VecDeque};
use std::mem::replace;
use std::net::IpAddr;
use std::time::Instant;

use ibcm_mad::Qpn;
use ibcm_sys::TimerHeap;
use slab::Slab;

use super::congestion::CongestionWindow;
use super::link::Link;
use super::queue_pair::QueuePair;
use super::route::Route;

/// Every link has a timer in the heap at all times, so that a post allocates none.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Due {
    At(Instant),
    Never,
}

pub struct Peer {
    pub window: CongestionWindow,
    waiting: VecDeque<Qpn>,
    is_ready: bool,
    links: usize,
}

#[derive(Default)]
pub struct Schedule {
    pub peers: Slab<Peer>,
    by_address: HashMap<IpAddr, usize>,
    links: usize,
    /// Peers with room in their window, and a queue pair that wants it.
    ready: VecDeque<usize>,
    /// Queue pairs with answers, a probe or local work, which need no window.
    pub urgent: VecDeque<Qpn>,
    timers: TimerHeap<Qpn, Due>,
}

impl Schedule {
    pub fn link(&mut self, qpn: Qpn, route: Route, max_window: u64) -> Link {
        let peer = *self.by_address.entry(route.address).or_insert_with(|| {
            let window = CongestionWindow::new(max_window);
            self.peers.insert(Peer { window, waiting: VecDeque::new(), is_ready: false, links: 0 })
        });
        self.links += 1;
        // Reserve room here, so that posting and polling need not allocate.
        self.urgent.reserve(self.links);
        self.ready.reserve(self.peers.len());
        let Peer { waiting, links, .. } = &mut self.peers[peer];
        *links += 1;
        waiting.reserve(*links);
        let mut timer = None;
        self.timers.set(&mut timer, Some(Due::Never), qpn);
        // The first move of a timer allocates the heap's free list.
        self.timers.set(&mut timer, Some(Due::Never), qpn);
        Link { route, peer, in_flight: 0, awaits_turn: false, is_urgent: false, timer }
    }

    pub fn unlink(&mut self, qpn: Qpn, mut link: Link) {
        self.timers.set(&mut link.timer, None, qpn);
        let peer = &mut self.peers[link.peer];
        peer.window.in_flight -= link.in_flight;
        peer.links -= 1;
        self.links -= 1;
        if peer.links == 0 {
            self.peers.remove(link.peer);
            self.by_address.remove(&link.route.address);
        }
        self.offer(link.peer);
    }

    /// Brings the lists up to date after anything has happened to `pair`.
    pub fn update(&mut self, pair: &mut QueuePair) {
        let QueuePair { endpoint, requester, responder, link: Some(link), .. } = pair else {
            return;
        };
        let peer = &mut self.peers[link.peer];
        peer.window.in_flight -= replace(&mut link.in_flight, requester.in_flight());
        peer.window.in_flight += link.in_flight;
        if requester.wants_turn() && !replace(&mut link.awaits_turn, true) {
            peer.waiting.push_back(endpoint.qpn);
        }
        let urgent =
            responder.has_output() || requester.wants_probe() || requester.has_local_work();
        if urgent && !replace(&mut link.is_urgent, true) {
            self.urgent.push_back(endpoint.qpn);
        }
        if let Some(deadline) = requester.deadline().into_iter().chain(responder.deadline()).min()
            && link.timer.is_none_or(|timer| Due::At(deadline) < self.timers.time(timer))
        {
            self.timers.set(&mut link.timer, Some(Due::At(deadline)), endpoint.qpn);
        }
        self.offer(link.peer);
    }

    /// Adds a peer to the ready list, if its window has room and a queue pair is waiting.
    pub fn offer(&mut self, index: usize) {
        if let Some(peer) = self.peers.get_mut(index)
            && !peer.waiting.is_empty()
            && peer.window.turn() > 0
            && !replace(&mut peer.is_ready, true)
        {
            self.ready.push_back(index);
        }
    }

    /// The next queue pair that may send, and its peer. The caller must `offer` the peer again
    /// afterwards.
    pub fn next_turn(&mut self) -> Option<(Qpn, usize)> {
        loop {
            let index = self.ready.pop_front()?;
            let Some(peer) = self.peers.get_mut(index) else { continue };
            peer.is_ready = false;
            if peer.window.turn() > 0
                && let Some(qpn) = peer.waiting.pop_front()
            {
                return Some((qpn, index));
            }
        }
    }

    pub fn has_output(&self) -> bool {
        !self.urgent.is_empty() || !self.ready.is_empty()
    }

    /// The urgent queue pair, if no other has output.
    pub fn lone_urgent(&self) -> Option<Qpn> {
        self.urgent.front().copied().filter(|_| self.urgent.len() == 1 && self.ready.is_empty())
    }

    /// The earliest timer, and its queue pair.
    pub fn next_timer(&self) -> Option<(Instant, Qpn)> {
        match self.timers.first()? {
            (Due::At(deadline), qpn) => Some((deadline, qpn)),
            (Due::Never, _) => None,
        }
    }

    pub fn stop_timer(&mut self, qpn: Qpn, link: &mut Link) {
        self.timers.set(&mut link.timer, Some(Due::Never), qpn);
    }
}
