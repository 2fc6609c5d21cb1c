//! The sending side of a device. It implements the transport's `Wire`: it applies the faults that
//! tests inject, gathers RC packets into batches, and picks a socket.
//!
//! A packet to an absent host stays in its socket's send buffer for seconds, while the kernel tries
//! to resolve the link address. Peers that have sent nothing lately therefore share a separate
//! socket, where they cannot block the live peers.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::batch::{Flow, GsoBatch};
use super::datagram_socket::DatagramSocket;
use super::faults::{Faults, PacketKind};
use super::socket::Socket;
use crate::packet::Buffer;
use crate::transport::{AccessDenied, PacketSpec, Route, Wire};
use crate::{Counters, icrc};

/// How many sockets the live peers are spread over.
const POOL: usize = 2;
const REMEMBERED_PEERS: usize = 256;
const MAX_DELAYED: usize = 65_536;
/// How long a peer counts as live after its latest packet.
const LIVE_FOR: Duration = Duration::from_secs(1);

pub struct SendPort {
    /// The device's address, and the UDP port of every peer.
    pub local: SocketAddr,
    interface: u32,
    pool: [Socket; POOL],
    for_unknown_peers: Socket,
    /// The socket for UD packets, which is opened when the first one is sent.
    for_datagrams: Option<DatagramSocket>,
    /// The packets that wait for [`flush`](Self::flush).
    batch: GsoBatch,
    can_segment: bool,
    last_seen: Box<[Option<(IpAddr, Instant)>]>,
    random: StdRng,
    faults: Faults,
    /// The packets that a test delays, each with the time at which it is due.
    delayed: VecDeque<(Instant, Route, Box<[u8]>)>,
    is_unplugged: bool,
    pub is_paused: bool,
    pub now: Instant,
    /// Only the counters that concern sending are used here.
    pub counters: Counters,
}

impl SendPort {
    pub fn new(local: SocketAddr, interface: u32, faults: Faults) -> io::Result<Self> {
        let socket = || Socket::for_sending(local, interface);
        let for_unknown_peers = socket()?;
        Ok(Self {
            local,
            interface,
            pool: [socket()?, socket()?],
            can_segment: for_unknown_peers.can_segment(),
            for_unknown_peers,
            for_datagrams: None,
            batch: GsoBatch::new(),
            last_seen: vec![None; REMEMBERED_PEERS].into(),
            random: StdRng::seed_from_u64(faults.loss_seed),
            faults,
            delayed: VecDeque::new(),
            is_unplugged: false,
            is_paused: false,
            now: Instant::now(),
            counters: Counters::default(),
        })
    }

    /// Sends from another address of its interface from now on.
    pub fn move_to(&mut self, local: SocketAddr) -> io::Result<()> {
        let socket = || Socket::for_sending(local, self.interface);
        (self.pool, self.for_unknown_peers, self.local) =
            ([socket()?, socket()?], socket()?, local);
        self.for_datagrams = None;
        // The delayed packets would come from the wrong address.
        self.delayed.clear();
        Ok(())
    }

    /// Stops sending for good. Delayed packets still go out, unless the device is paused: those
    /// count as never having left it.
    pub fn unplug(&mut self) {
        self.is_unplugged = true;
        if self.is_paused {
            self.delayed.clear();
        }
    }

    pub fn on_packet_from(&mut self, peer: IpAddr) {
        self.last_seen[slot(peer)] = Some((peer, self.now));
    }

    /// Whether a test has put `peer` out of reach.
    fn is_cut_off_from(&self, peer: IpAddr) -> bool {
        self.is_unplugged
            || self.faults.cable.as_ref().is_some_and(|cable| !cable.lock().reaches(peer))
    }

    /// Whether a test has cut `peer` off from us. The receiver has to enforce this for multicast,
    /// because a sender cannot leave out one member.
    pub fn ignores_multicast_from(&self, peer: IpAddr) -> bool {
        self.is_unplugged
            || self.faults.cable.as_ref().is_some_and(|cable| !cable.lock().hears(peer))
    }

    /// Sends at once, unless a test wants the packet lost or delayed.
    pub fn emit(&mut self, route: &Route, packet: &mut [u8], kind: PacketKind) -> io::Result<()> {
        if self.loses(route, kind) || self.delays(route, packet) {
            Ok(())
        } else {
            self.send_alone(route, packet)
        }
    }

    /// How long to delay a packet, or `None` to send it at once. A packet never overtakes one that
    /// is delayed.
    fn delay(&self) -> Option<Duration> {
        let delay = self.faults.cable.as_ref()?.lock().delay;
        (self.is_paused || !delay.is_zero() || !self.delayed.is_empty()).then_some(delay)
    }

    fn delays(&mut self, route: &Route, packet: &[u8]) -> bool {
        let Some(delay) = self.delay() else { return false };
        match self.now.checked_add(delay).filter(|_| self.delayed.len() < MAX_DELAYED) {
            Some(due) => self.delayed.push_back((due, *route, packet.into())),
            None => self.counters.dropped_on_purpose += 1,
        }
        true
    }

    /// When the oldest delayed packet is due.
    pub fn deadline(&self) -> Option<Instant> {
        self.delayed.front().map(|(due, ..)| *due)
    }

    /// Sends the delayed packets that are due. They count as having left the device already, so
    /// they go out even if it has been unplugged since.
    pub fn send_due(&mut self) {
        while self.deadline().is_some_and(|due| due <= self.now)
            && let Some((_, route, mut packet)) = self.delayed.pop_front()
        {
            // A failure is counted as a loss.
            let _ = self.send_alone(&route, &mut packet);
        }
    }

    fn loses(&mut self, route: &Route, kind: PacketKind) -> bool {
        let is_lost = matches!(kind, PacketKind::Data)
            && self.faults.loss > 0.0
            && self.random.random_bool(self.faults.loss)
            || self.is_cut_off_from(route.address)
            || self.faults.cable.as_ref().is_some_and(|cable| cable.lock().loses(kind));
        self.counters.dropped_on_purpose += u64::from(is_lost);
        is_lost
    }

    fn is_live(&self, peer: IpAddr) -> bool {
        // A group needs no link address looked up.
        peer.is_multicast()
            || self.last_seen[slot(peer)]
                .is_some_and(|(it, last_seen)| it == peer && self.now < last_seen + LIVE_FOR)
    }

    fn destination(&self, route: &Route) -> SocketAddr {
        // This keeps the scope of a link-local address.
        let mut to = self.local;
        to.set_ip(route.address);
        to
    }

    /// The flow for a batch on `route`, or `None` if the kernel has no GSO or the peer is not live.
    fn flow(&self, route: &Route) -> Option<Flow> {
        let to = self.destination(route);
        let flow = Flow { from: self.pool[socket_index(to)].local, to, route: *route };
        (self.can_segment && self.is_live(route.address)).then_some(flow)
    }

    /// Sends the RC packet of `length` bytes at the batch's end, with the batch if it can.
    fn send_laid_out(&mut self, route: &Route, length: usize, scratch: &mut Buffer) {
        if self.loses(route, PacketKind::Data) {
            return;
        }
        if self.delay().is_some() {
            scratch[..length].copy_from_slice(&self.batch.end()[..length]);
            if self.delays(route, &scratch[..length]) {
                return;
            }
        }
        let flow = self.batch.flow.filter(|flow| flow.route == *route).or_else(|| self.flow(route));
        if !flow.is_some_and(|flow| self.batch.push(flow, length)) {
            scratch[..length].copy_from_slice(&self.batch.end()[..length]);
            let Some(flow) = flow else {
                // A failure is counted as a loss.
                let _ = self.send_alone(route, &mut scratch[..length]);
                return;
            };
            self.flush();
            self.batch.end()[..length].copy_from_slice(&scratch[..length]);
            self.batch.push(flow, length);
        }
        if self.batch.is_full() {
            self.flush();
        }
    }

    /// Sends the batch.
    pub fn flush(&mut self) {
        let GsoBatch { flow: Some(Flow { to, route, .. }), segment, packets, .. } = self.batch
        else {
            return;
        };
        let (socket, bytes) = (&self.pool[socket_index(to)], self.batch.bytes());
        let sent = match socket.send(to, &route, bytes, segment) {
            Ok(()) => u64::from(packets),
            Err(error) if is_full(&error) || packets == 1 => 0,
            // Not every route takes a batch: one through IPsec does not.
            Err(_) => (bytes.chunks_mut(segment))
                .map(|packet| u64::from(send_with_icrc(socket, to, &route, packet).is_ok()))
                .sum(),
        };
        self.counters.packets_sent += sent;
        self.counters.dropped_send_failed += u64::from(packets) - sent;
        self.batch.clear();
    }

    /// Sends one packet outside a batch. A full socket buffer counts as a lost packet, and not as
    /// an error.
    fn send_alone(&mut self, route: &Route, packet: &mut [u8]) -> io::Result<()> {
        self.flush();
        let (to, is_live) = (self.destination(route), self.is_live(route.address));
        let mut send = |socket: &Socket| send_with_icrc(socket, to, route, packet);
        let mut result =
            send(if is_live { &self.pool[socket_index(to)] } else { &self.for_unknown_peers });
        // The socket may be full of packets to absent hosts, while this peer is present and merely
        // new to us. So try a fresh socket.
        if !is_live
            && result.as_ref().is_err_and(is_full)
            && let Ok(fresh) = Socket::for_sending(self.local, self.interface)
        {
            self.for_unknown_peers = fresh;
            result = send(&self.for_unknown_peers);
        }
        match result {
            Ok(()) => self.counters.packets_sent += 1,
            Err(_) => self.counters.dropped_send_failed += 1,
        }
        result.or_else(|error| if is_full(&error) { Ok(()) } else { Err(error) })
    }
}

impl Wire for SendPort {
    fn send(&mut self, route: &Route, packet: &mut [u8]) {
        // A failure is counted as a loss.
        let _ = self.emit(route, packet, PacketKind::Data);
    }

    fn send_datagram(&mut self, route: &Route, packet: &mut [u8]) -> io::Result<bool> {
        if self.loses(route, PacketKind::Data) || self.delays(route, packet) {
            return Ok(true);
        }
        self.flush();
        let to = self.destination(route);
        if self.for_datagrams.is_none() {
            self.for_datagrams = DatagramSocket::open(self.local, self.interface).ok();
        }
        let sent = match &mut self.for_datagrams {
            Some(socket) => socket.send(self.now, (to, route), packet),
            // The process has no descriptor left.
            None => match send_with_icrc(&self.for_unknown_peers, to, route, packet) {
                Err(error) if is_full(&error) => Ok(false),
                outcome => outcome.map(|()| true),
            },
        };
        match sent {
            Ok(is_sent) => self.counters.packets_sent += u64::from(is_sent),
            Err(_) => self.counters.dropped_send_failed += 1,
        }
        sent
    }

    fn send_filled(
        &mut self,
        route: &Route,
        (header, length, fill): PacketSpec,
        scratch: &mut Buffer,
    ) -> Result<(), AccessDenied> {
        let (packet, start) = header.emit(length, self.batch.end());
        fill(&mut packet[start..][..length])?;
        let length = packet.len();
        self.send_laid_out(route, length, scratch);
        Ok(())
    }
}

fn send_with_icrc(
    socket: &Socket,
    to: SocketAddr,
    route: &Route,
    packet: &mut [u8],
) -> io::Result<()> {
    icrc::fill_in(socket.local, to, 0, packet);
    socket.send(to, route, packet, packet.len())
}

fn is_full(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::WouldBlock
}

/// Which socket of the pool serves a peer.
fn socket_index(peer: SocketAddr) -> usize {
    slot(peer.ip()) % POOL
}

fn slot(peer: IpAddr) -> usize {
    let low_bits = match peer {
        IpAddr::V4(peer) => peer.to_bits(),
        IpAddr::V6(peer) => peer.to_bits() as u32,
    };
    low_bits as usize % REMEMBERED_PEERS
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;

    use ibcm_mad::Qpn;

    use super::*;
    use crate::packet::{Header, MAX_PACKET, Opcode, Operation};

    #[test]
    fn a_batch_arrives_as_packets_even_if_the_kernel_refuses_to_cut_it() {
        for has_no_checksum in [0, 1] {
            let peer = UdpSocket::bind("127.0.0.1:0").unwrap();
            peer.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
            let to = peer.local_addr().unwrap();
            let mut send_port = SendPort::new(to, 1, Faults::default()).unwrap();
            // The kernel cuts only what has checksums.
            send_port.pool[socket_index(to)]
                .set(libc::SOL_SOCKET, libc::SO_NO_CHECK, has_no_checksum)
                .unwrap();
            send_port.on_packet_from(to.ip());
            let route = Route { address: to.ip(), traffic_class: 0, hop_limit: 64 };
            let headers =
                [1, 2, 3].map(|at| Header::new(Opcode::only(Operation::Send), Qpn(77), at));
            let mut buffer = [0; MAX_PACKET];
            for header in &headers {
                send_port.send_filled(&route, (header, 256, &|_| Ok(())), &mut buffer).unwrap();
            }
            assert_eq!(send_port.counters.packets_sent, if send_port.can_segment { 0 } else { 3 });
            send_port.flush();
            assert_eq!(send_port.counters.packets_sent, 3);
            for header in headers {
                let (length, from) = peer.recv_from(&mut buffer).unwrap();
                assert_eq!(Header::parse(&buffer[..length]).unwrap().0, header);
                assert!(icrc::verify(from, to, 0, &buffer[..length]));
            }
        }
    }
}
