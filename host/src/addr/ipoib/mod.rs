//! ARP and neighbour discovery as datagram-mode IPoIB does them, with no I/O and no clock.
//!
//! They resolve IP addresses on an InfiniBand port that has no IPoIB interface in the kernel. The
//! crate's private `ipoib` module supplies the queue pair and the multicast groups.
//!
//! A frame is IPoIB's 4-byte header and its payload. After each call that changes a
//! [`Neighbours`], drain [`poll_transmit`](Neighbours::poll_transmit) and
//! [`poll_answer`](Neighbours::poll_answer).

mod arp;
mod discovery;
mod frame;
mod lookups;

use std::collections::{BTreeSet, VecDeque};
use std::net::IpAddr;
use std::task::Poll;
use std::time::{Duration, Instant};

use etherparse::EtherType;
use ibcm_mad::{Gid, Qpn};
use ibcm_sys::Cache;

use discovery::ALL_NODES;
pub use discovery::solicited_node;
pub use frame::LinkAddress;
use frame::{BROADCAST, Malformed, Message, is_unicast};
use lookups::{Lookups, MAX_TARGETS};

const CACHE_LIFETIME: Duration = Duration::from_secs(60);
const MAX_CACHED: usize = 16_384;
const MAX_REPLIES: usize = 1024;
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// Where a frame goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum To<R> {
    /// To the group of 255.255.255.255 or of an IPv6 multicast address.
    Group(IpAddr),
    /// Back to the port whose frame came with this `R`, at this queue pair.
    Sender(R, Qpn),
}

/// The neighbours of one port in one partition.
///
/// A `W` waits for a lookup. An `R` is the way back to a frame's sender.
pub struct Neighbours<W, R: Copy> {
    own: LinkAddress,
    addresses: BTreeSet<IpAddr>,
    cache: Cache<IpAddr, LinkAddress>,
    lookups: Lookups<W>,
    // Each kind of frame has its own queue, so that a flood of one cannot crowd out another.
    announcements: BTreeSet<IpAddr>,
    requests: VecDeque<(To<R>, Vec<u8>)>,
    replies: VecDeque<(To<R>, Vec<u8>)>,
    next_warning: Option<Instant>,
    dropped: u64,
}

impl<W, R: Copy> Neighbours<W, R> {
    /// Creates the state for the interface at `own`, with no IP addresses yet.
    pub fn new(own: LinkAddress) -> Self {
        Self {
            own,
            addresses: BTreeSet::new(),
            cache: Cache::new(MAX_CACHED),
            lookups: Lookups::new(),
            announcements: BTreeSet::new(),
            requests: VecDeque::new(),
            replies: VecDeque::new(),
            next_warning: None,
            dropped: 0,
        }
    }

    /// Answers for a unicast address from now on, and announces it, once for each call.
    /// Any other address is ignored.
    pub fn add_address(&mut self, _now: Instant, address: IpAddr) {
        let address = address.to_canonical();
        if is_unicast(address) {
            self.addresses.insert(address);
            self.announcements.insert(address);
            self.lookups.complete(address, self.own);
        }
    }

    /// The interface is at another queue pair or GID now. Each address is announced again.
    pub fn move_to(&mut self, own: LinkAddress) {
        self.own = own;
        self.cache.clear();
        self.announcements.extend(&self.addresses);
    }

    /// Finds who has `target`. `Pending` is answered exactly once, by
    /// [`poll_answer`](Self::poll_answer), within 3.5 s or at the deadline if that is sooner.
    ///
    /// The answer is `None` at once unless both addresses are unicast and of one family, and when
    /// 4,096 other targets or 65,536 waiters are pending.
    pub fn resolve(
        &mut self,
        now: Instant,
        source: IpAddr,
        target: IpAddr,
        deadline: Instant,
        waiter: W,
    ) -> Poll<LinkAddress> {
        let ends @ [source, target] = [source, target].map(|end| end.to_canonical());
        if self.addresses.contains(&target) {
            return Poll::Ready(self.own);
        }
        if let Some(&link) = self.cache.peek(now, &target) {
            return Poll::Ready(link);
        }
        if !is_unicast(source) || !is_unicast(target) || source.is_ipv4() != target.is_ipv4() {
            self.lookups.fail(waiter);
        } else if self.lookups.wait(now, ends, deadline, waiter) {
            self.send_request(ends);
        }
        Poll::Pending
    }

    /// Takes any frame that reached the interface, from the queue pair `from_qpn`.
    pub fn receive(&mut self, now: Instant, frame: &[u8], from: R, from_qpn: Qpn) {
        match parse(frame) {
            Err(Malformed) => self.dropped += 1,
            Ok(None) => {}
            // Our own multicasts come back to us.
            Ok(Some(
                Message::Request { link: Some(link), .. } | Message::Advertisement { link, .. },
            )) if link == self.own => {}
            Ok(Some(Message::Advertisement { address, link, overrides })) => {
                let contradicts =
                    self.cache.peek(now, &address).is_some_and(|&known| known != link);
                if overrides || !contradicts {
                    self.learn(now, address, link, false);
                }
            }
            Ok(Some(Message::Request { source, link, target })) => {
                let is_for_us = self.addresses.contains(&target);
                if let Some(link) = link.filter(|_| !source.is_unspecified()) {
                    self.learn(now, source, link, is_for_us);
                }
                if is_for_us {
                    let back = To::Sender(from, link.map_or(from_qpn, |link| link.qpn));
                    self.reply(target, source, link, back);
                }
            }
        }
    }

    /// The next frame to send.
    pub fn poll_transmit(&mut self) -> Option<(To<R>, Vec<u8>)> {
        match self.announcements.pop_first() {
            Some(IpAddr::V4(address)) => {
                Some((To::Group(BROADCAST), arp::request(self.own, address, address)))
            }
            Some(IpAddr::V6(address)) => {
                let frame = discovery::advertisement(self.own, address, ALL_NODES);
                Some((To::Group(ALL_NODES.into()), frame))
            }
            None => self.replies.pop_front().or_else(|| self.requests.pop_front()),
        }
    }

    /// The next lookup that has ended; `None` beside the waiter means that the host is absent.
    pub fn poll_answer(&mut self) -> Option<(W, Option<LinkAddress>)> {
        self.lookups.poll_answer()
    }

    /// Drops what is cached for a port, so that its addresses are asked for again.
    pub fn forget(&mut self, gid: Gid) {
        self.cache.remove_where(|_, link| link.gid == gid);
    }

    /// Whether any lookup is still waiting for its host.
    pub fn is_resolving(&self) -> bool {
        !self.lookups.is_empty()
    }

    /// When to call [`handle_timers`](Self::handle_timers); never, unless we are asking.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.lookups.next_deadline()
    }

    /// Gives up and asks again, as each is due.
    pub fn handle_timers(&mut self, now: Instant) {
        self.lookups.expire(now);
        while let Some(ends) = self.lookups.poll_resend(now) {
            self.send_request(ends);
        }
    }

    /// How many frames were malformed.
    pub fn dropped(&self) -> u64 {
        self.dropped
    }

    fn send_request(&mut self, ends: [IpAddr; 2]) {
        let (group, frame) = match ends {
            [IpAddr::V4(source), IpAddr::V4(target)] => {
                (BROADCAST, arp::request(self.own, source, target))
            }
            [IpAddr::V6(source), IpAddr::V6(target)] => {
                (solicited_node(target).into(), discovery::solicitation(self.own, source, target))
            }
            _ => unreachable!("resolve refuses mixed families"),
        };
        push_within(MAX_TARGETS, &mut self.requests, (To::Group(group), frame));
    }

    fn reply(
        &mut self,
        address: IpAddr,
        requester: IpAddr,
        link: Option<LinkAddress>,
        back: To<R>,
    ) {
        let reply = match (address, requester, link) {
            (IpAddr::V4(address), IpAddr::V4(requester), Some(link)) => {
                (back, arp::reply((self.own, address), link, requester))
            }
            (IpAddr::V6(_), IpAddr::V6(requester), _) if requester.is_unspecified() => {
                self.announcements.insert(address);
                return;
            }
            (IpAddr::V6(address), IpAddr::V6(requester), _) => {
                (back, discovery::advertisement(self.own, address, requester))
            }
            _ => unreachable!("a frame has one family, and ARP always has a link address"),
        };
        push_within(MAX_REPLIES, &mut self.replies, reply);
    }

    /// Caches a neighbour only if it asked for us, or if we have asked for it.
    fn learn(&mut self, now: Instant, address: IpAddr, link: LinkAddress, asked_for_us: bool) {
        if self.addresses.contains(&address) {
            if link.gid != self.own.gid && self.next_warning.is_none_or(|until| until <= now) {
                self.next_warning = Some(now + WARNING_INTERVAL);
                tracing::warn!(%address, port = %link.gid, "another port claims our address");
            }
        } else if asked_for_us
            || self.lookups.contains(address)
            || self.cache.peek(now, &address).is_some()
        {
            self.cache.insert(address, link, now + CACHE_LIFETIME);
            self.lookups.complete(address, link);
        }
    }
}

/// Gives `None` for a frame that says nothing about neighbours.
fn parse(frame: &[u8]) -> Result<Option<Message>, Malformed> {
    let (&[high, low, _, _], payload) = frame.split_first_chunk().ok_or(Malformed)?;
    match EtherType(u16::from_be_bytes([high, low])) {
        EtherType::ARP => arp::parse(payload),
        EtherType::IPV6 => discovery::parse(payload),
        _ => Ok(None),
    }
}

/// Queues a frame, or drops it if the queue is full. The requester will ask again.
fn push_within<T>(limit: usize, queue: &mut VecDeque<T>, frame: T) {
    if queue.len() < limit {
        queue.push_back(frame);
    }
}
