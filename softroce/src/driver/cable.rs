//! A test's handle on the faults between a soft device and its network, which it can change while
//! the device runs. The settings are kept in `faults`, and the send port applies them.

use std::fmt;
use std::net::IpAddr;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Weak};
use std::time::Duration;

use ibcm_sys::Mutex;

use super::engine::Engine;
use super::faults::CableFaults;

/// For tests: a simulated cable that joins one soft device at a time to its network. Clones refer
/// to the same cable.
///
/// Opening a second device on a cable unplugs the first, and the second takes over its address.
#[derive(Clone)]
pub struct Cable(Arc<AssertUnwindSafe<Shared>>);

struct Shared {
    faults: Arc<Mutex<CableFaults>>,
    engine: Mutex<Weak<Engine>>,
}

impl Cable {
    /// Makes a cable that reaches only its own address and loses nothing. `seed` decides which
    /// packets are lost after [`set_loss`](Self::set_loss).
    pub fn new(seed: u64) -> Self {
        let faults = Arc::new(Mutex::new(CableFaults::new(seed)));
        Self(Arc::new(AssertUnwindSafe(Shared { faults, engine: Mutex::new(Weak::new()) })))
    }

    /// The address of the cable's device, or `None` until one has been opened on it.
    pub fn address(&self) -> Option<IpAddr> {
        self.0.faults.lock().address
    }

    /// Loses each MAD and each other packet that is sent with `probability`, from 0 to 1.
    pub fn set_loss(&self, probability: f64) {
        self.send_delayed_ack();
        self.0.faults.lock().loss = probability;
    }

    /// Sets whether this device's unicast packets reach `peer`.
    pub fn set_reachable(&self, peer: IpAddr, is_reachable: bool) {
        self.send_delayed_ack();
        self.0.faults.lock().reachable.insert(peer, is_reachable);
    }

    /// Sets whether the multicast packets of `peer` reach this device.
    pub fn set_heard(&self, peer: IpAddr, is_heard: bool) {
        self.0.faults.lock().heard.insert(peer, is_heard);
    }

    /// Delays each packet that this device sends by `delay`. The packets stay in order.
    pub fn set_delay(&self, delay: Duration) {
        self.send_delayed_ack();
        self.0.faults.lock().delay = delay;
    }

    /// Loses the next CM message with this attribute ID that is sent.
    pub fn lose_next(&self, attribute: u16) {
        self.0.faults.lock().cm_to_lose.push(attribute);
    }

    /// Pauses or resumes the cable's device. Packets that arrive during a pause wait in its
    /// sockets.
    pub fn set_paused(&self, is_paused: bool) {
        self.send_delayed_ack();
        self.engine().into_iter().for_each(|engine| engine.set_paused(is_paused));
    }

    /// How many packets have been lost through [`set_loss`](Self::set_loss) and
    /// [`lose_next`](Self::lose_next).
    pub fn lost(&self) -> u64 {
        self.0.faults.lock().lost
    }

    /// Cuts the cable's current device off for good.
    pub fn unplug(&self) {
        self.send_delayed_ack();
        if let Some(engine) = self.engine() {
            engine.with(|state, _| state.send_port.unplug());
            engine.set_paused(false);
        }
    }

    /// Sends any ACK that is being held back for a reply, so that a new fault affects only later
    /// traffic.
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
