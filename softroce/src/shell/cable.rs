//! Faults between a soft device and its network, which a test changes while the device runs.

use std::collections::HashSet;
use std::net::IpAddr;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use ibcm_sys::Mutex;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::device::{bind, bind_loopback};
use super::engine::{Engine, Sockets};
use crate::{Config, OpenError};

/// An address is free only once the old device's thread has woken, and once any child that was
/// being started meanwhile has closed its copy of the socket.
const VACATING_TIME: Duration = Duration::from_secs(30);

/// For tests: what joins one soft device at a time to its network. Clones share it.
///
/// A device that is opened on a cable which has had one unplugs that one, and takes its address.
#[derive(Clone)]
pub struct Cable(Arc<AssertUnwindSafe<Mutex<State>>>);

struct State {
    loss: f64,
    /// One for data and one for MADs, so that the timing between the two changes nothing.
    dice: [StdRng; 2],
    in_reach: HashSet<IpAddr>,
    lost: u64,
    address: Option<IpAddr>,
    engine: Weak<Engine>,
}

/// What a packet carries.
#[derive(Clone, Copy)]
pub enum Cargo {
    Data,
    Mad,
}

impl Cable {
    /// One that reaches only its own address, and loses nothing. The seed decides what it will.
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(AssertUnwindSafe(Mutex::new(State {
            loss: 0.0,
            dice: [seed, !seed].map(StdRng::seed_from_u64),
            in_reach: HashSet::new(),
            lost: 0,
            address: None,
            engine: Weak::new(),
        }))))
    }

    /// The address of its devices, once it has had one.
    pub fn address(&self) -> Option<IpAddr> {
        self.0.lock().address
    }

    /// Loses each MAD and each other packet that is sent with `probability`, from 0 to 1.
    pub fn set_loss(&self, probability: f64) {
        self.settle();
        self.0.lock().loss = probability;
    }

    /// Whether packets get to `peer`, and whether its multicast gets to us.
    pub fn set_reachable(&self, peer: IpAddr, is_reachable: bool) {
        self.settle();
        let peers = &mut self.0.lock().in_reach;
        _ = if is_reachable { peers.insert(peer) } else { peers.remove(&peer) };
    }

    /// How many packets [`set_loss`](Self::set_loss) has cost.
    pub fn lost(&self) -> u64 {
        self.0.lock().lost
    }

    /// Silences its present device for good.
    pub fn unplug(&self) {
        self.settle();
        self.engine().inspect(|engine| engine.lock().outlet.is_unplugged = true);
    }

    /// Sends an ACK that waits for a reply, so that a fault strikes only what comes after it.
    fn settle(&self) {
        self.engine().inspect(|engine| engine.with(|_, _| ()));
    }

    fn engine(&self) -> Option<Arc<Engine>> {
        self.0.lock().engine.upgrade()
    }

    pub(super) fn reaches(&self, peer: IpAddr) -> bool {
        let state = self.0.lock();
        peer.is_multicast() || state.address == Some(peer) || state.in_reach.contains(&peer)
    }

    pub(super) fn loses(&self, cargo: Cargo) -> bool {
        let state = &mut *self.0.lock();
        let is_lost = state.loss > 0.0 && state.dice[cargo as usize].random::<f64>() < state.loss;
        state.lost += u64::from(is_lost);
        is_lost
    }

    /// The sockets of its last device's address. That device may live on, so it gets another.
    pub(super) fn take_over(&self, config: &Config) -> Result<Option<(Sockets, u32)>, OpenError> {
        let Some(address) = self.address() else { return Ok(None) };
        self.unplug();
        if let Some(engine) = self.engine() {
            engine.move_to(bind_loopback(config)?.0)?;
        }
        let deadline = Instant::now() + VACATING_TIME;
        loop {
            match bind(address, config) {
                Err(OpenError::PortInUse(_)) if Instant::now() < deadline => {
                    thread::sleep(Duration::from_millis(1));
                }
                outcome => return outcome.map(Some),
            }
        }
    }

    pub(super) fn plug_in(&self, engine: &Arc<Engine>) {
        let address = engine.sockets().data.local.ip();
        let mut state = self.0.lock();
        (state.address, state.engine) = (Some(address), Arc::downgrade(engine));
    }
}

impl PartialEq for Cable {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Cable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cable").field(&self.address()).finish()
    }
}
