//! The sockets that packets leave by.
//!
//! A packet that waits for an absent host's link address fills its socket's send buffer for
//! seconds. So peers that have not been heard lately share a socket of their own.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::cable::{Cable, Cargo};
use super::datagram::Socket;
use super::train::{Track, Train};
use crate::packet::Buffer;
use crate::transport::{Blueprint, Denied, Route, Wire};
use crate::{Config, Counters, icrc};

const POOL: usize = 2;
const REMEMBERED_PEERS: usize = 256;
const LATELY: Duration = Duration::from_secs(1);

pub struct Outlet {
    /// The device's address, and the UDP port of every peer.
    pub local: SocketAddr,
    interface: u32,
    pool: [Socket; POOL],
    for_strangers: Socket,
    /// The packets that wait for [`flush`](Self::flush).
    train: Train,
    can_segment: bool,
    heard: Box<[Option<(IpAddr, Instant)>]>,
    loss: f64,
    random: StdRng,
    cable: Option<Cable>,
    pub is_unplugged: bool,
    pub now: Instant,
    /// Only those about sending.
    pub counters: Counters,
}

impl Outlet {
    pub fn new(local: SocketAddr, interface: u32, config: &Config) -> io::Result<Self> {
        let socket = || Socket::for_sending(local, interface);
        let for_strangers = socket()?;
        Ok(Self {
            local,
            interface,
            pool: [socket()?, socket()?],
            can_segment: for_strangers.can_segment(),
            for_strangers,
            train: Train::new(),
            heard: vec![None; REMEMBERED_PEERS].into(),
            loss: config.loss,
            random: StdRng::seed_from_u64(config.loss_seed),
            cable: config.cable.clone(),
            is_unplugged: false,
            now: Instant::now(),
            counters: Counters::default(),
        })
    }

    /// Sends from another address of its interface from now on.
    pub fn move_to(&mut self, local: SocketAddr) -> io::Result<()> {
        let socket = || Socket::for_sending(local, self.interface);
        (self.pool, self.for_strangers, self.local) = ([socket()?, socket()?], socket()?, local);
        Ok(())
    }

    pub fn heard_from(&mut self, peer: IpAddr) {
        self.heard[slot(peer)] = Some((peer, self.now));
    }

    /// Whether a test has put `peer` out of reach.
    pub fn is_cut_off_from(&self, peer: IpAddr) -> bool {
        self.is_unplugged || self.cable.as_ref().is_some_and(|cable| !cable.reaches(peer))
    }

    /// Sends at once, unless a test wants the packet lost.
    pub fn emit(&mut self, route: &Route, packet: &mut [u8], cargo: Cargo) -> io::Result<()> {
        if self.loses(route, cargo) { Ok(()) } else { self.send_alone(route, packet) }
    }

    fn loses(&mut self, route: &Route, cargo: Cargo) -> bool {
        let is_lost =
            matches!(cargo, Cargo::Data) && self.loss > 0.0 && self.random.random_bool(self.loss)
                || self.is_cut_off_from(route.address)
                || self.cable.as_ref().is_some_and(|cable| cable.loses(cargo));
        self.counters.dropped_on_purpose += u64::from(is_lost);
        is_lost
    }

    fn is_live(&self, peer: IpAddr) -> bool {
        // A group needs no link address looked up.
        peer.is_multicast()
            || self.heard[slot(peer)]
                .is_some_and(|(it, heard)| it == peer && self.now < heard + LATELY)
    }

    fn destination(&self, route: &Route) -> SocketAddr {
        // This keeps the scope of a link-local address.
        let mut to = self.local;
        to.set_ip(route.address);
        to
    }

    /// Trains go only to live peers.
    fn track(&self, route: &Route) -> Option<Track> {
        let to = self.destination(route);
        let track = Track { from: self.pool[place(to)].local, to, route: *route };
        (self.can_segment && self.is_live(route.address)).then_some(track)
    }

    /// Sends the RC packet of `length` bytes at the train's end, with the train if it can.
    fn send_laid_out(&mut self, route: &Route, length: usize, spare: &mut Buffer) {
        if self.loses(route, Cargo::Data) {
            return;
        }
        let track =
            self.train.track.filter(|track| track.route == *route).or_else(|| self.track(route));
        if !track.is_some_and(|track| self.train.couple(track, length)) {
            spare[..length].copy_from_slice(&self.train.end()[..length]);
            let Some(track) = track else {
                let _counted_as_a_loss = self.send_alone(route, &mut spare[..length]);
                return;
            };
            self.flush();
            self.train.end()[..length].copy_from_slice(&spare[..length]);
            self.train.couple(track, length);
        }
        if self.train.is_full() {
            self.flush();
        }
    }

    /// Sends the train.
    pub fn flush(&mut self) {
        let Train { track: Some(Track { to, route, .. }), segment, packets, .. } = self.train
        else {
            return;
        };
        let (socket, bytes) = (&self.pool[place(to)], self.train.bytes());
        let sent = match socket.send(to, &route, bytes, segment) {
            Ok(()) => u64::from(packets),
            Err(error) if is_full(&error) || packets == 1 => 0,
            // Not every route takes a train: one through IPsec does not.
            Err(_) => (bytes.chunks_mut(segment))
                .map(|packet| u64::from(seal_and_send(socket, to, &route, packet).is_ok()))
                .sum(),
        };
        self.counters.packets_sent += sent;
        self.counters.dropped_send_failed += u64::from(packets) - sent;
        self.train.clear();
    }

    /// A full buffer is a loss like any other, and no error.
    fn send_alone(&mut self, route: &Route, packet: &mut [u8]) -> io::Result<()> {
        self.flush();
        let (to, is_live) = (self.destination(route), self.is_live(route.address));
        let mut send = |socket: &Socket| seal_and_send(socket, to, route, packet);
        let mut result = send(if is_live { &self.pool[place(to)] } else { &self.for_strangers });
        // The first packet to a live host must not queue behind those to absent ones either.
        if !is_live
            && result.as_ref().is_err_and(is_full)
            && let Ok(fresh) = Socket::for_sending(self.local, self.interface)
        {
            self.for_strangers = fresh;
            result = send(&self.for_strangers);
        }
        match result {
            Ok(()) => self.counters.packets_sent += 1,
            Err(_) => self.counters.dropped_send_failed += 1,
        }
        result.or_else(|error| if is_full(&error) { Ok(()) } else { Err(error) })
    }
}

impl Wire for Outlet {
    fn send(&mut self, route: &Route, packet: &mut [u8]) {
        let _counted_as_a_loss = self.emit(route, packet, Cargo::Data);
    }

    fn send_filled(
        &mut self,
        route: &Route,
        (header, length, fill): Blueprint,
        spare: &mut Buffer,
    ) -> Result<(), Denied> {
        let (packet, start) = header.emit(length, self.train.end());
        fill(&mut packet[start..][..length])?;
        let length = packet.len();
        self.send_laid_out(route, length, spare);
        Ok(())
    }
}

fn seal_and_send(
    socket: &Socket,
    to: SocketAddr,
    route: &Route,
    packet: &mut [u8],
) -> io::Result<()> {
    icrc::seal(socket.local, to, 0, packet);
    socket.send(to, route, packet, packet.len())
}

fn is_full(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::WouldBlock
}

/// Which socket of the pool serves a peer.
fn place(peer: SocketAddr) -> usize {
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
    use crate::packet::{Header, LARGEST_PACKET, Opcode, Operation};

    #[test]
    fn a_train_arrives_as_packets_even_if_the_kernel_refuses_to_cut_it() {
        for has_no_checksum in [0, 1] {
            let peer = UdpSocket::bind("127.0.0.1:0").unwrap();
            peer.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
            let to = peer.local_addr().unwrap();
            let mut outlet = Outlet::new(to, 1, &Config::loopback()).unwrap();
            // The kernel cuts only what has checksums.
            outlet.pool[place(to)]
                .set(libc::SOL_SOCKET, libc::SO_NO_CHECK, has_no_checksum)
                .unwrap();
            outlet.heard_from(to.ip());
            let route = Route { address: to.ip(), traffic_class: 0, hop_limit: 64 };
            let headers =
                [1, 2, 3].map(|at| Header::new(Opcode::only(Operation::Send), Qpn(77), at));
            let mut buffer = [0; LARGEST_PACKET];
            for header in &headers {
                outlet.send_filled(&route, (header, 256, &|_| Ok(())), &mut buffer).unwrap();
            }
            assert_eq!(outlet.counters.packets_sent, if outlet.can_segment { 0 } else { 3 });
            outlet.flush();
            assert_eq!(outlet.counters.packets_sent, 3);
            for header in headers {
                let (length, from) = peer.recv_from(&mut buffer).unwrap();
                assert_eq!(Header::parse(&buffer[..length]).unwrap().0, header);
                assert!(icrc::verify(from, to, 0, &buffer[..length]));
            }
        }
    }
}
