//! Notices whether the kernel has an IPoIB interface on a port. If it has, our own interface sends
//! nothing, because our ARP and ND frames would draw the peers' IP traffic to our queue pair.

use std::time::{Duration, Instant};

use crate::addr::Ipoib;
use ibcm_mad::Gid;

/// On a port with no events, how long an answer holds.
const TRUSTED_FOR: Duration = Duration::from_secs(1);

pub(crate) struct KernelWatch {
    port: Gid,
    is_polled: bool,
    polled: Option<Instant>,
    has_interface: bool,
}

impl KernelWatch {
    pub fn new(port: Gid, is_polled: bool) -> Self {
        Self { port, is_polled, polled: None, has_interface: false }
    }

    /// Drops the cached answer. Call it when the kernel has announced a change of its links.
    pub fn forget(&mut self) {
        self.polled = None;
    }

    pub fn has_interface(&mut self, now: Instant) -> bool {
        if self.polled.is_none_or(|polled| self.is_polled && now >= polled + TRUSTED_FOR) {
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
