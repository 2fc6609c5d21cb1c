//! The state that all contexts of one stand-in adapter share. A test holds it as an [`Adapter`], to
//! inject events and to read what the stack has asked for.

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use ibcm::mad::{Access, AddressVector};
use ibcm_datapath::backend::{DeviceEvent, Handle};
use tempfile::TempDir;

use super::events::Events;
use super::profile::Profile;

/// A test's handle to one adapter. It does not keep the device open.
#[derive(Clone)]
pub struct Adapter(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub profile: Profile,
    /// The folder that takes the place of `/sys`.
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
    /// Makes an adapter that imitates this profile.
    pub fn new(profile: Profile) -> Self {
        let (root, (events, log)) = (TempDir::new().unwrap(), Default::default());
        Self(Arc::new(Shared { profile, root, events, log }))
    }

    /// The folder that takes the place of `/sys`.
    pub fn sysfs(&self) -> &Path {
        self.0.root.path()
    }

    /// Sends an event to each of its contexts.
    pub fn report(&self, event: DeviceEvent) {
        self.0.events.send(event);
    }

    /// Locks and returns the record of what the stack has asked of this adapter.
    pub fn log(&self) -> MutexGuard<'_, Log> {
        self.0.log.lock().unwrap()
    }
}
