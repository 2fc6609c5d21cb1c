//! Waits for the kernel to resolve next hops, any number at once and without blocking.
//!
//! Address resolution uses one watch, and `sender` uses another for the MADs that it parks.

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
use crate::addr::waiters::Waiters;
use crate::addr::{NextHop, Route, Routes, netlink, scoped};

const NEIGHBOUR_EVENTS: u32 = 3;
const DISCARD_PORT: u16 = 9;

/// The kernel gives up after about 3 s and says so. This bounds the wait if that event is lost.
const MAX_WAIT: Duration = Duration::from_secs(10);

/// Holds waiters of type `W`, each until its next hop answers or turns out to be absent.
///
/// Call [`take_resolved`](Self::take_resolved) when the descriptor is readable, and at the
/// deadline.
pub struct NeighbourWatch<W> {
    events: Private<Socket>,
    waiters: Waiters<NextHop, W>,
}

impl<W> NeighbourWatch<W> {
    /// A watch with no waiters, which causes no wake-ups.
    pub fn open() -> io::Result<Self> {
        Ok(Self { events: netlink::open()?, waiters: Waiters::new() })
    }

    /// Has the kernel resolve the next hop of `route`. Returns the waiter at once if there is
    /// nothing to wait for.
    pub fn watch(
        &mut self,
        routes: &Routes,
        route: &Route,
        timeout: Duration,
        waiter: W,
    ) -> io::Result<Option<W>> {
        let Some(hop) = route.next_hop else { return Ok(Some(waiter)) };
        if routes.knows(hop)? {
            return Ok(Some(waiter));
        }
        if !self.waiters.contains(hop) {
            // Subscribe before asking, or the answer could fall between the two.
            self.events.add_membership(NEIGHBOUR_EVENTS)?;
            let known = solicit(route.source, hop).and_then(|()| routes.knows(hop));
            if !matches!(known, Ok(false)) {
                self.unsubscribe_if_idle();
                return known.map(|_| Some(waiter));
            }
        }
        self.waiters.insert(hop, Instant::now() + timeout.min(MAX_WAIT), waiter);
        Ok(None)
    }

    /// When a waiter next times out.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.waiters.next_deadline()
    }

    /// Takes the waiters that are done, each with whether its next hop answered.
    pub fn take_resolved(&mut self, routes: &Routes) -> Vec<(W, bool)> {
        let mut settled = Vec::new();
        loop {
            let resolutions = match netlink::read(&self.events) {
                Ok(RouteNetlinkMessage::NewNeighbour(event)) => {
                    resolution(&event).into_iter().collect()
                }
                Ok(_) => Vec::new(),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                // The socket overflowed, so any answer may have been missed.
                Err(_) => {
                    let known =
                        self.waiters.keys().filter(|&hop| routes.knows(hop).unwrap_or(false));
                    known.map(|hop| (hop, true)).collect()
                }
            };
            for (hop, answered) in resolutions {
                for waiter in self.waiters.remove(hop) {
                    settled.push((waiter, answered));
                }
            }
        }
        let now = Instant::now();
        while let Some((hop, waiter)) = self.waiters.pop_expired(now) {
            settled.push((waiter, routes.knows(hop).unwrap_or(false)));
        }
        self.unsubscribe_if_idle();
        settled
    }

    fn unsubscribe_if_idle(&self) {
        if self.waiters.is_empty() {
            // If this fails, we only wake up needlessly.
            let _ = self.events.drop_membership(NEIGHBOUR_EVENTS);
        }
    }
}

impl<W> AsFd for NeighbourWatch<W> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

/// Makes the kernel resolve a next hop, by sending an empty datagram to its discard port. Asking by
/// netlink would need a privilege. Each datagram gets its own socket, because it counts against the
/// socket's buffer while it waits.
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

/// The next hop that an event is about, and whether it answered, if the kernel knows by now.
fn resolution(event: &NeighbourMessage) -> Option<(NextHop, bool)> {
    let address = event.attributes.iter().find_map(|attribute| match *attribute {
        NeighbourAttribute::Destination(NeighbourAddress::Inet(ip)) => Some(ip.into()),
        NeighbourAttribute::Destination(NeighbourAddress::Inet6(ip)) => Some(ip.into()),
        _ => None,
    })?;
    let state = event.header.state;
    let hop = NextHop { address, interface: event.header.ifindex };
    (is_usable(state) || state == NeighbourState::Failed).then_some((hop, is_usable(state)))
}
