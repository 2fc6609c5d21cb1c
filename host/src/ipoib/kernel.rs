//! Whether the kernel does IPoIB on a port, and ARP and ND are therefore not ours to speak.

use std::time::{Duration, Instant};

use crate::addr::Ipoib;
use ibcm_mad::Gid;

/// An interface can come or go at any time, but a flood of frames must not become one of reads.
const TRUSTED_FOR: Duration = Duration::from_secs(1);

pub(super) struct KernelWatch {
    port: Gid,
    polled: Option<Instant>,
    has_interface: bool,
}

impl KernelWatch {
    pub fn new(port: Gid) -> Self {
        Self { port, polled: None, has_interface: false }
    }

    pub fn has_interface(&mut self, now: Instant) -> bool {
        if self.polled.is_none_or(|polled| now >= polled + TRUSTED_FOR) {
            let has_interface = !Ipoib::on_port(self.port).is_empty();
            if has_interface && !self.has_interface {
                tracing::warn!(
                    "the kernel has an IPoIB interface on port {}, so ibcm sends no ARP or ND \
                     there; put the address on that interface",
                    self.port
                );
            }
            (self.polled, self.has_interface) = (Some(now), has_interface);
        }
        self.has_interface
    }
}
