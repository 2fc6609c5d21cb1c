//! The socket that UD datagrams leave by. Nobody resends those, so it says when it has no room.
//!
//! Its buffer also holds the packets that wait for absent hosts' link addresses, for seconds. A
//! buffer that does not drain is taken to be full of those, and a new socket takes over.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::socket::Socket;
use crate::icrc;
use crate::transport::Route;

/// A link of 2 Mbit/s makes room for a packet in this time.
const MAX_STALL: Duration = Duration::from_millis(5);
/// After this, the kernel is short of something else than room in a queue.
const MAX_REFUSAL: Duration = Duration::from_secs(2);
/// A send also fails for an ICMP error about an earlier packet, once for each.
const TRIES: usize = 8;

pub struct DatagramSocket {
    socket: Socket,
    interface: u32,
    /// Since when it has taken nothing.
    full_since: Option<Instant>,
}

impl DatagramSocket {
    pub fn open(local: SocketAddr, interface: u32) -> io::Result<Self> {
        let socket = Socket::for_sending(local, interface)?;
        socket.report_drops()?;
        Ok(Self { socket, interface, full_since: None })
    }

    /// Returns false if it has no room yet.
    pub fn send(
        &mut self,
        now: Instant,
        (to, route): (SocketAddr, &Route),
        packet: &mut [u8],
    ) -> io::Result<bool> {
        let mut tries = 0;
        loop {
            icrc::fill_in(self.socket.local, to, 0, packet);
            let Err(cause) = self.socket.send(to, route, packet, packet.len()) else {
                self.full_since = None;
                return Ok(true);
            };
            tries += 1;
            let stalled = now.saturating_duration_since(*self.full_since.get_or_insert(now));
            match cause.raw_os_error() {
                Some(libc::EAGAIN) if stalled < MAX_STALL => return Ok(false),
                Some(libc::EAGAIN) => match Self::open(self.socket.local, self.interface) {
                    Ok(new) => *self = new,
                    Err(_) => return Ok(false),
                },
                Some(libc::ENOBUFS) if stalled < MAX_REFUSAL => return Ok(false),
                Some(libc::ENOBUFS) => return Err(cause),
                _ if tries < TRIES => {}
                _ => {
                    self.full_since = None;
                    return Err(cause);
                }
            }
        }
    }
}
