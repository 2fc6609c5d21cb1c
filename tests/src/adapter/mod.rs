//! A stand-in for real adapters: a wrapper over a soft or ibsim device that plays a [`Profile`].
//!
//! It has a made-up sysfs, which the stack reads as it reads a real one, and it sends the events
//! that the driver would. It refuses what the driver refuses. None of it was checked against an
//! adapter: the profiles are from the drivers' sources.

mod context;
mod events;
mod mads;
mod profile;
mod sysfs;

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use context::Context;
use events::Events;
use ibcm::Builder;
use ibcm::mad::{Access, AddressVector};
use ibcm_datapath::backend::{Backend, DeviceEvent, Handle};
use ibcm_host::SoftwarePort;
pub use profile::{BNXT_RE, HFI1, MLX4, MLX5_ROCE, MLX5_VF, PROFILES, Profile};
use sysfs::Sysfs;
use tempfile::TempDir;

/// A test's hold on one adapter. It does not keep the device open.
#[derive(Clone)]
pub struct Adapter(Arc<Shared>);

struct Shared {
    profile: Profile,
    /// What stands for `/sys`.
    root: TempDir,
    events: Events,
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

    /// Puts it around the one port of a stack.
    pub fn play(&self, builder: Builder) -> Builder {
        let this = self.clone();
        builder.stand_in(move |port| this.wrap(port))
    }

    pub(crate) fn wrap(&self, mut port: SoftwarePort) -> SoftwarePort {
        let sysfs = Arc::new(Sysfs::mirror(self.clone(), port.tables));
        let open = |has_queues| -> Arc<dyn Backend> {
            Arc::new(Context::open(self.clone(), port.backend.clone(), sysfs.clone(), has_queues))
        };
        (port.backend, port.events) = (open(true), Some(open(false)));
        if sysfs.needs_grh() {
            port.mads = Arc::new(mads::GrhOnly { inner: port.mads, sysfs: sysfs.clone() });
        }
        port.tables = sysfs;
        port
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
