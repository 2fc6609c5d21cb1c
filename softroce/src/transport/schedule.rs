//! Whose turn it is, and whose timer is next. Only queue pairs with work are listed.
//!
//! Entries are never searched for and removed: one that has gone stale does nothing when it is due.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};
use std::mem::replace;
use std::net::IpAddr;
use std::time::Instant;

use ibcm_mad::Qpn;
use slab::Slab;

use super::queue_pair::QueuePair;
use super::route::Route;
use super::window::Window;

/// A queue pair's place in the schedule.
pub struct Link {
    pub route: Route,
    pub peer: usize,
    in_flight: u64,
    pub awaits_turn: bool,
    pub is_urgent: bool,
    pub timer: Option<Instant>,
}

pub struct Peer {
    pub window: Window,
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
    timers: BinaryHeap<Reverse<(Instant, Qpn)>>,
}

impl Schedule {
    pub fn link(&mut self, route: Route, largest_window: u64) -> Link {
        let peer = *self.by_address.entry(route.address).or_insert_with(|| {
            let window = Window::new(largest_window);
            self.peers.insert(Peer { window, waiting: VecDeque::new(), is_ready: false, links: 0 })
        });
        self.links += 1;
        // Room now, so that posting and polling need not allocate. Overtaken timers pile up a little.
        self.timers.reserve(self.links + 64);
        self.urgent.reserve(self.links);
        self.ready.reserve(self.peers.len());
        let Peer { waiting, links, .. } = &mut self.peers[peer];
        *links += 1;
        waiting.reserve(*links);
        Link { route, peer, in_flight: 0, awaits_turn: false, is_urgent: false, timer: None }
    }

    pub fn unlink(&mut self, link: Link) {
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
        let QueuePair { endpoint, requester, responder, link: Some(link) } = pair else { return };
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
            && link.timer.is_none_or(|timer| deadline < timer)
        {
            link.timer = Some(deadline);
            self.timers.push(Reverse((deadline, endpoint.qpn)));
        }
        self.offer(link.peer);
    }

    /// Lists a peer as ready, if it is.
    pub fn offer(&mut self, index: usize) {
        if let Some(peer) = self.peers.get_mut(index)
            && !peer.waiting.is_empty()
            && peer.window.turn() > 0
            && !replace(&mut peer.is_ready, true)
        {
            self.ready.push_back(index);
        }
    }

    /// The next queue pair that may send, and its peer, to be offered again afterwards.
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

    pub fn deadline(&self) -> Option<Instant> {
        self.timers.peek().map(|Reverse((deadline, _))| *deadline)
    }

    pub fn next_due(&mut self, now: Instant) -> Option<(Instant, Qpn)> {
        self.deadline().filter(|&deadline| deadline <= now)?;
        self.timers.pop().map(|Reverse(timer)| timer)
    }
}
