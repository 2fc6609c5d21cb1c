//! The packet loss, delay and partitions that tests inject. `Config` and `Cable` set them, and the
//! send port consults them for each packet.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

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
    /// One generator for data and one for MADs, so that their interleaving does not change which
    /// packets are lost.
    random: [StdRng; 2],
    pub reachable: HashMap<IpAddr, bool>,
    /// The peers whose multicast gets to us.
    pub heard: HashMap<IpAddr, bool>,
    pub delay: Duration,
    /// The attribute IDs of the CM messages to lose, each once.
    pub cm_to_lose: Vec<u16>,
    pub lost: u64,
    pub address: Option<IpAddr>,
}

/// What a packet carries.
#[derive(Clone, Copy)]
pub enum PacketKind {
    Data,
    /// With its attribute ID, if it is a CM message.
    Mad(Option<u16>),
}

impl CableFaults {
    pub fn new(seed: u64) -> Self {
        let random = [seed, !seed].map(StdRng::seed_from_u64);
        let (loss, reachable, heard, delay, cm_to_lose, lost, address) = Default::default();
        Self { loss, random, reachable, heard, delay, cm_to_lose, lost, address }
    }

    pub fn reaches(&self, peer: IpAddr) -> bool {
        peer.is_multicast()
            || self.address == Some(peer)
            || self.reachable.get(&peer) == Some(&true)
    }

    pub fn hears(&self, peer: IpAddr) -> bool {
        self.address == Some(peer) || self.heard.get(&peer) == Some(&true)
    }

    pub fn loses(&mut self, kind: PacketKind) -> bool {
        let (random, attribute) = match kind {
            PacketKind::Data => (&mut self.random[0], None),
            PacketKind::Mad(attribute) => (&mut self.random[1], attribute),
        };
        let chosen = self.cm_to_lose.iter().position(|&wanted| Some(wanted) == attribute);
        let is_lost = (self.loss > 0.0 && random.random::<f64>() < self.loss)
            | chosen.map(|place| self.cm_to_lose.remove(place)).is_some();
        self.lost += u64::from(is_lost);
        is_lost
    }
}
