//! Hands the server's devices to clients in the same process.
//!
//! A client opens a hardware device by itself. A soft device exists only in the process that made
//! it, so the clients of a test's broker get it from here.

use std::collections::HashMap;
use std::sync::Arc;

use ibcm_cm_core::PortId;
use ibcm_datapath::Device;
use ibcm_mad::port::PortTables;

type SharedPort = (Device, Arc<dyn PortTables>);

/// The devices of a [`Server`](crate::Server), for clients in its process.
#[derive(Clone)]
pub struct SharedDevices {
    pub(crate) ports: HashMap<PortId, SharedPort>,
    _kept: Option<Arc<dyn Send + Sync>>,
}

impl SharedDevices {
    pub(crate) fn new(ports: HashMap<PortId, SharedPort>) -> Self {
        Self { ports, _kept: None }
    }

    /// Has its clients keep something alive, such as the server's thread.
    pub(crate) fn keeping(self, kept: impl Send + Sync + 'static) -> Self {
        Self { _kept: Some(Arc::new(kept)), ..self }
    }
}
