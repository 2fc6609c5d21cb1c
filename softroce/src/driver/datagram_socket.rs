//! The socket through which the send port sends UD packets. UD has no resends, so when the socket
//! is full we report that and do not drop the packet.
//!
//! A packet to an absent host stays in the socket's send buffer for seconds, while the kernel tries
//! to resolve the link address. Such packets can fill the buffer, so a stalled socket is replaced
//! with a new one. It is not replaced while earlier sockets are draining, because that means the
//! link is merely slow.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::socket::Socket;
use crate::icrc;
use crate::transport::Route;

/// How long a socket may stay full before it is replaced. Even a link of 2 Mbit/s makes room for a
/// packet in this time.
const MAX_STALL: Duration = Duration::from_millis(5);
/// How long an earlier socket counts as draining after a packet has left it.
const DRAINING: Duration = Duration::from_millis(100);
/// How long a replaced socket is kept. The kernel gives up on a link address sooner than this.
const RETIRED_LIFETIME: Duration = Duration::from_secs(5);
const MAX_RETIRED: usize = 8;
/// How long `ENOBUFS` is taken to mean a full queue on the interface. After that the send fails.
const MAX_REFUSAL: Duration = Duration::from_secs(2);
/// How often a send is tried after other errors. Each ICMP error about an earlier packet makes one
/// send fail.
const TRIES: usize = 8;

pub struct DatagramSocket {
    socket: Socket,
    interface: u32,
    /// Since when the socket has refused every packet.
    full_since: Option<Instant>,
    /// The replaced sockets, oldest first. Each has the time when it was replaced or last drained,
    /// and the bytes that it held at the last check.
    retired: VecDeque<(Socket, Instant, usize)>,
    drained_at: Option<Instant>,
    /// Whether the members on this host have had the packet that is being tried again.
    has_looped: bool,
}

fn open(local: SocketAddr, interface: u32) -> io::Result<Socket> {
    let socket = Socket::for_sending(local, interface)?;
    socket.report_drops().map(|()| socket)
}

impl DatagramSocket {
    pub fn open(local: SocketAddr, interface: u32) -> io::Result<Self> {
        let (full_since, retired, drained_at, has_looped) = Default::default();
        let socket = open(local, interface)?;
        Ok(Self { socket, interface, full_since, retired, drained_at, has_looped })
    }

    /// Sends a packet, or returns false if there is no room yet.
    pub fn send(
        &mut self,
        now: Instant,
        (to, route): (SocketAddr, &Route),
        packet: &mut [u8],
    ) -> io::Result<bool> {
        let mut tries = 0;
        let outcome = loop {
            icrc::fill_in(self.socket.local, to, 0, packet);
            let Err(cause) = self.socket.send(to, route, packet, packet.len()) else {
                break Ok(true);
            };
            tries += 1;
            let stalled = now.saturating_duration_since(*self.full_since.get_or_insert(now));
            match cause.raw_os_error() {
                Some(libc::EAGAIN) if stalled >= MAX_STALL && self.replace(now) => {}
                Some(libc::EAGAIN) => return Ok(false),
                Some(libc::ENOBUFS) if stalled < MAX_REFUSAL => {
                    // The kernel makes this host's copy before the interface refuses the packet.
                    if to.ip().is_multicast() && !std::mem::replace(&mut self.has_looped, true) {
                        self.socket.loop_multicast(false)?;
                    }
                    return Ok(false);
                }
                Some(libc::ENOBUFS) => break Err(cause),
                _ if tries < TRIES => {}
                _ => break Err(cause),
            }
        };
        self.full_since = None;
        self.retired.retain(|&(_, since, _)| now < since + RETIRED_LIFETIME);
        if std::mem::take(&mut self.has_looped) {
            self.socket.loop_multicast(true)?;
        }
        outcome
    }

    /// Returns whether a new socket has taken over.
    fn replace(&mut self, now: Instant) -> bool {
        for (socket, since, held) in &mut self.retired {
            let left = socket.unsent_bytes();
            // If the buffer shrinks much later, the kernel has given up on a host. That does not
            // count as draining.
            if std::mem::replace(held, left) > left && now < *since + 10 * DRAINING {
                (self.drained_at, *since) = (Some(now), now);
            }
        }
        if self.drained_at.is_some_and(|at| now < at + DRAINING) {
            return false;
        }
        let Ok(new) = open(self.socket.local, self.interface) else { return false };
        if self.retired.len() == MAX_RETIRED {
            self.retired.pop_front();
        }
        let held = self.socket.unsent_bytes();
        self.retired.push_back((std::mem::replace(&mut self.socket, new), now, held));
        (self.full_since, self.has_looped) = (None, false);
        true
    }
}
