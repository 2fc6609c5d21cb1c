//! Faults between a soft device and its network, which a test changes while the device runs.

use std::fmt;
use std::net::IpAddr;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Weak};

use ibcm_sys::Mutex;

use super::engine::Engine;
use super::faults::CableFaults;

/// For tests: what joins one soft device at a time to its network. Clones share it.
///
/// A device that is opened on a cable which has had one unplugs that one, and takes its address.
#[derive(Clone)]
pub struct Cable(Arc<AssertUnwindSafe<Shared>>);

struct Shared {
    faults: Arc<Mutex<CableFaults>>,
    engine: Mutex<Weak<Engine>>,
}

impl Cable {
    /// One that reaches only its own address, and loses nothing. The seed decides what it will.
    pub fn new(seed: u64) -> Self {
        let faults = Arc::new(Mutex::new(CableFaults::new(seed)));
        Self(Arc::new(AssertUnwindSafe(Shared { faults, engine: Mutex::new(Weak::new()) })))
    }

    /// The address of its devices, once it has had one.
    pub fn address(&self) -> Option<IpAddr> {
        self.0.faults.lock().address
    }

    /// Loses each MAD and each other packet that is sent with `probability`, from 0 to 1.
    pub fn set_loss(&self, probability: f64) {
        self.send_delayed_ack();
        self.0.faults.lock().loss = probability;
    }

    /// Whether packets get to `peer`, and whether its multicast gets to us.
    pub fn set_reachable(&self, peer: IpAddr, is_reachable: bool) {
        self.send_delayed_ack();
        let peers = &mut self.0.faults.lock().reachable;
        if is_reachable {
            peers.insert(peer);
        } else {
            peers.remove(&peer);
        }
    }

    /// How many packets [`set_loss`](Self::set_loss) has cost.
    pub fn lost(&self) -> u64 {
        self.0.faults.lock().lost
    }

    /// Silences its present device for good.
    pub fn unplug(&self) {
        self.send_delayed_ack();
        if let Some(engine) = self.engine() {
            engine.lock().send_port.is_unplugged = true;
        }
    }

    /// Sends an ACK that waits for a reply, so that a fault strikes only what comes after it.
    fn send_delayed_ack(&self) {
        if let Some(engine) = self.engine() {
            engine.with(|_, _| ());
        }
    }

    pub(super) fn engine(&self) -> Option<Arc<Engine>> {
        self.0.engine.lock().upgrade()
    }

    pub(super) fn faults(&self) -> Arc<Mutex<CableFaults>> {
        Arc::clone(&self.0.faults)
    }

    pub(super) fn plug_in(&self, engine: &Arc<Engine>) {
        let address = engine.sockets().data.local.ip();
        *self.0.engine.lock() = Arc::downgrade(engine);
        self.0.faults.lock().address = Some(address);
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
