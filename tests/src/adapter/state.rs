//! What all contexts of one adapter share, and what a test sees of it.

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use ibcm::mad::{Access, AddressVector};
use ibcm_datapath::backend::{DeviceEvent, Handle};
use tempfile::TempDir;

use super::events::Events;
use super::profile::Profile;

/// A test's hold on one adapter. It does not keep the device open.
#[derive(Clone)]
pub struct Adapter(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub profile: Profile,
    /// What stands for `/sys`.
    root: TempDir,
    pub events: Events,
    log: Mutex<Log>,
}

/// What the stack has asked of an adapter.
#[derive(Default)]
pub struct Log {
    /// Each completion queue, with its interrupt vector.
    pub completion_queues: Vec<(Handle, u16)>,
    /// The access flags of each memory region.
    pub regions: Vec<Access>,
    /// Each address handle's vector.
    pub addresses: Vec<AddressVector>,
    /// The vendor options with which each queue pair has come to RTR.
    pub ece_options: Vec<u32>,
}

impl Adapter {
    /// One that plays this profile.
    pub fn new(profile: Profile) -> Self {
        let (root, (events, log)) = (TempDir::new().unwrap(), Default::default());
        Self(Arc::new(Shared { profile, root, events, log }))
    }

    /// What stands for `/sys`.
    pub fn sysfs(&self) -> &Path {
        self.0.root.path()
    }

    /// Sends an event to each of its contexts.
    pub fn report(&self, event: DeviceEvent) {
        self.0.events.send(event);
    }

    /// What it has been asked so far.
    pub fn log(&self) -> MutexGuard<'_, Log> {
        self.0.log.lock().unwrap()
    }
}
