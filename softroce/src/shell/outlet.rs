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
use crate::transport::{Route, Wire};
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
        Ok(Self {
            local,
            interface,
            pool: [socket()?, socket()?],
            for_strangers: socket()?,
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

    /// Sends, unless a test wants the packet lost.
    pub fn emit(&mut self, route: &Route, packet: &mut [u8], cargo: Cargo) -> io::Result<()> {
        if self.is_cut_off_from(route.address)
            || self.cable.as_ref().is_some_and(|cable| cable.loses(cargo))
        {
            self.counters.dropped_on_purpose += 1;
            return Ok(());
        }
        self.seal_and_send(route, packet)
    }

    /// Adds the ICRC and sends. A full buffer is a loss like any other, and no error.
    fn seal_and_send(&mut self, route: &Route, packet: &mut [u8]) -> io::Result<()> {
        // This keeps the scope of a link-local address.
        let mut to = self.local;
        to.set_ip(route.address);
        let mut send = |socket: &Socket| {
            icrc::seal(socket.local, to, packet);
            socket.send(to, route, packet)
        };
        let is_full = |error: &io::Error| error.kind() == io::ErrorKind::WouldBlock;
        let slot = slot(route.address);
        // A group needs no link address looked up.
        let is_live = route.address.is_multicast()
            || self.heard[slot]
                .is_some_and(|(peer, heard)| peer == route.address && self.now < heard + LATELY);
        let mut result = send(if is_live { &self.pool[slot % POOL] } else { &self.for_strangers });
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
        if self.loss > 0.0 && self.random.random_bool(self.loss) {
            self.counters.dropped_on_purpose += 1;
        } else {
            let _counted_as_a_loss = self.emit(route, packet, Cargo::Data);
        }
    }
}

fn slot(peer: IpAddr) -> usize {
    let low_bits = match peer {
        IpAddr::V4(peer) => peer.to_bits(),
        IpAddr::V6(peer) => peer.to_bits() as u32,
    };
    low_bits as usize % REMEMBERED_PEERS
}
