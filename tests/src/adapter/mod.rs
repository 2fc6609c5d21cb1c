//! A stand-in for real adapters: a wrapper over a soft or ibsim device that imitates a [`Profile`].
//!
//! The stand-in has a made-up sysfs, which the stack reads as it reads a real one. It sends the
//! events that the driver would send, and refuses what the driver refuses. The profiles come from
//! the drivers' sources, and have not been checked against an adapter.

mod context;
mod events;
mod mads;
mod profile;
mod state;
mod sysfs;

use std::sync::Arc;

use context::Context;
use ibcm::Builder;
use ibcm_datapath::backend::Backend;
use ibcm_host::SoftwarePort;
pub use profile::{BNXT_RE, HFI1, MLX4, MLX5_ROCE, MLX5_VF, PROFILES, Profile};
pub use state::{Adapter, Log};
use sysfs::Sysfs;

impl Adapter {
    /// Makes the builder wrap its stack's port in this adapter. The stack must have only one port.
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
}
