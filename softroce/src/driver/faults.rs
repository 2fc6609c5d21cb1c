//! The packet loss and the partitions that tests inject.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;

use ibcm_sys::Mutex;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

/// The faults that a device is opened with.
#[derive(Default)]
pub struct Faults {
    /// The probability that a packet is lost, unless it is a MAD.
    pub loss: f64,
    pub loss_seed: u64,
    pub cable: Option<Arc<Mutex<CableFaults>>>,
}

/// The faults of a [`Cable`](crate::Cable), which a test changes while the device runs.
pub struct CableFaults {
    pub loss: f64,
    /// One for data and one for MADs, so that the timing between the two changes nothing.
    random: [StdRng; 2],
    pub reachable: HashSet<IpAddr>,
    pub lost: u64,
    pub address: Option<IpAddr>,
}

/// What a packet carries.
#[derive(Clone, Copy)]
pub enum PacketKind {
    Data,
    Mad,
}

impl CableFaults {
    pub fn new(seed: u64) -> Self {
        let random = [seed, !seed].map(StdRng::seed_from_u64);
        Self { loss: 0.0, random, reachable: HashSet::new(), lost: 0, address: None }
    }

    pub fn reaches(&self, peer: IpAddr) -> bool {
        peer.is_multicast() || self.address == Some(peer) || self.reachable.contains(&peer)
    }

    pub fn loses(&mut self, kind: PacketKind) -> bool {
        let is_lost = self.loss > 0.0 && self.random[kind as usize].random::<f64>() < self.loss;
        self.lost += u64::from(is_lost);
        is_lost
    }
}
