//! Waiting for next hops to answer, any number at once.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv6Addr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use ibcm_sys::Private;
use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState,
};
use netlink_sys::Socket;

use crate::addr::routes::is_usable;
use crate::addr::{NextHop, Route, Routes, netlink, scoped};

const NEIGHBOUR_EVENTS: u32 = 3;
const DISCARD_PORT: u16 = 9;

/// The kernel gives up after about 3 s and says so. This bounds the wait if that word is lost.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// Holds waiters of type `W`, each until its next hop answers or turns out to be absent.
///
/// Call [`settle`](Self::settle) when the descriptor is readable or the deadline comes.
pub struct NeighbourWatch<W> {
    events: Private<Socket>,
    waiting: HashMap<NextHop, BTreeMap<Turn, W>>,
    deadlines: BTreeMap<Turn, NextHop>,
    turns: u64,
}

/// A waiter's deadline, made unique.
type Turn = (Instant, u64);

impl<W> NeighbourWatch<W> {
    /// A watch with no waiters, which causes no wake-ups.
    pub fn open() -> io::Result<Self> {
        Ok(Self {
            events: netlink::open()?,
            waiting: HashMap::new(),
            deadlines: BTreeMap::new(),
            turns: 0,
        })
    }

    /// Has the kernel look for the next hop of `route`. If there is nothing to wait for, the waiter
    /// comes straight back.
    pub fn watch(
        &mut self,
        routes: &Routes,
        route: &Route,
        patience: Duration,
        waiter: W,
    ) -> io::Result<Option<W>> {
        let Some(hop) = route.next_hop else { return Ok(Some(waiter)) };
        if routes.knows(hop)? {
            return Ok(Some(waiter));
        }
        if !self.waiting.contains_key(&hop) {
            // Subscribe before asking, or the answer could fall between the two.
            self.events.add_membership(NEIGHBOUR_EVENTS)?;
            let known = solicit(route.source, hop).and_then(|()| routes.knows(hop));
            if !matches!(known, Ok(false)) {
                self.rest_if_idle();
                return known.map(|_| Some(waiter));
            }
        }
        self.turns += 1;
        let turn = (Instant::now() + patience.min(LONGEST_WAIT), self.turns);
        self.waiting.entry(hop).or_default().insert(turn, waiter);
        self.deadlines.insert(turn, hop);
        Ok(None)
    }

    /// When a waiter next runs out of patience.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first_key_value().map(|(&(deadline, _), _)| deadline)
    }

    /// Takes the waiters that are done, each with whether its next hop answered.
    pub fn settle(&mut self, routes: &Routes) -> Vec<(W, bool)> {
        let mut settled = Vec::new();
        loop {
            let verdicts = match netlink::read(&self.events) {
                Ok(RouteNetlinkMessage::NewNeighbour(news)) => verdict(&news).into_iter().collect(),
                Ok(_) => Vec::new(),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                // The socket overflowed, so any answer may have been missed.
                Err(_) => {
                    let known =
                        self.waiting.keys().filter(|&&hop| routes.knows(hop).unwrap_or(false));
                    known.map(|&hop| (hop, true)).collect()
                }
            };
            for (hop, answered) in verdicts {
                for (turn, waiter) in self.waiting.remove(&hop).unwrap_or_default() {
                    self.deadlines.remove(&turn);
                    settled.push((waiter, answered));
                }
            }
        }
        self.expire(routes, &mut settled);
        self.rest_if_idle();
        settled
    }

    fn expire(&mut self, routes: &Routes, settled: &mut Vec<(W, bool)>) {
        let now = Instant::now();
        while let Some(due) = self.deadlines.first_entry().filter(|entry| entry.key().0 <= now) {
            let (turn, hop) = due.remove_entry();
            let Some(waiters) = self.waiting.get_mut(&hop) else { continue };
            settled.extend(
                waiters.remove(&turn).map(|waiter| (waiter, routes.knows(hop).unwrap_or(false))),
            );
            if waiters.is_empty() {
                self.waiting.remove(&hop);
            }
        }
    }

    fn rest_if_idle(&self) {
        if self.waiting.is_empty() {
            // Failing that, we only wake up needlessly.
            self.events.drop_membership(NEIGHBOUR_EVENTS).ok();
        }
    }
}

impl<W> AsFd for NeighbourWatch<W> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

/// Asking by netlink takes a privilege; an empty datagram to the discard port does not. It gets a
/// socket of its own, because it counts against that socket's buffer for as long as it waits.
fn solicit(source: IpAddr, hop: NextHop) -> io::Result<()> {
    // An IPv4 route may have an IPv6 gateway.
    let source = if source.is_ipv4() == hop.address.is_ipv4() {
        source
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let socket = UdpSocket::bind(scoped(source, 0, hop.interface))?;
    socket.set_nonblocking(true)?;
    socket.send_to(&[], scoped(hop.address, DISCARD_PORT, hop.interface)).map(drop)
}

fn verdict(news: &NeighbourMessage) -> Option<(NextHop, bool)> {
    let address = news.attributes.iter().find_map(|attribute| match *attribute {
        NeighbourAttribute::Destination(NeighbourAddress::Inet(ip)) => Some(ip.into()),
        NeighbourAttribute::Destination(NeighbourAddress::Inet6(ip)) => Some(ip.into()),
        _ => None,
    })?;
    let state = news.header.state;
    let hop = NextHop { address, interface: news.header.ifindex };
    (is_usable(state) || state == NeighbourState::Failed).then_some((hop, is_usable(state)))
}
