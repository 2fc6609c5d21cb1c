//! Following devices and addresses that come and go.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::addr::Change;
use ibcm_cm_core::PortId;

use super::LocalHost;
use crate::Input;
use crate::outcome::Outcome;
use crate::port::{Kind, Port};

/// A new device's nodes come one by one, and udev then grants the rights. So we look again, after
/// pauses that double from the first to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(20), Duration::from_secs(3)];

impl LocalHost {
    /// For a host that borrows its ports: the broker has these now.
    pub fn borrow(&self, numbers: Vec<(PortId, String)>) {
        self.selection.lock().numbers = numbers;
        self.scan_soon();
    }

    /// Has it claim each port that comes from now on, as it does while a wildcard is listened on.
    pub fn claim_new_ports(&self) {
        self.claims_new_ports.store(true, Relaxed);
    }

    pub(super) fn scan_soon(&self) {
        *self.next_scan.lock() = Some((Instant::now(), PAUSES[0]));
        self.poller.wake();
    }

    pub(super) fn read_changes(&self, into: &mut Vec<Input>) {
        let changes = self.changes.take();
        // Most of the kernel's device events are not about RDMA.
        if changes.is_empty() {
            return;
        }
        self.epoch.advance();
        if !self.selection.lock().is_hardware() {
            return;
        }
        for change in changes {
            match change {
                // Another interface may have it too.
                Change::AddressRemoved(ip) if !self.roce.routes.still_has(ip) => {
                    into.push(Input::AddressRemoved(ip));
                }
                Change::Failover(bond) => into.push(Input::Failover(bond)),
                Change::Devices => self.scan_soon(),
                _ => {}
            }
        }
    }

    pub(super) fn scan_if_due(&self, now: Instant, into: &mut Vec<Input>) {
        let due = self.next_scan.lock().take_if(|(due, _)| *due <= now);
        let Some((_, pause)) = due.filter(|_| self.selection.lock().is_hardware()) else { return };
        let is_last = pause > PAUSES[1];
        *self.next_scan.lock() = (!is_last).then(|| (now + pause, 2 * pause));

        let before = self.ports();
        let Ok(found) = self.selection.lock().find(&before) else { return };
        *self.ports.lock() = found.clone();
        for gone in before.iter().filter(|old| !found.iter().any(|port| Arc::ptr_eq(port, old))) {
            self.remove_port(gone, into);
        }
        if !self.claims_new_ports.load(Relaxed) && !self.numbers.lock().has_wildcard_listener() {
            return;
        }
        for port in found
            .iter()
            .filter(|port| port.claim.get().is_none() && port.incarnation.get().is_some())
        {
            match self.claim(port) {
                Ok(_) => into.push(Input::PortAdded(port.id)),
                Err(cause) if is_last => tracing::warn!("leaving a port out: {cause}"),
                Err(_) => {}
            }
        }
    }

    /// Its descriptors close with the last thread that is using it.
    fn remove_port(&self, port: &Port, into: &mut Vec<Input>) {
        // It has only got its verbs node, which is no loss.
        let (Kind::Hardware(hardware), Some(_)) = (&port.kind, port.incarnation.get()) else {
            return;
        };
        self.epoch.advance();
        tracing::info!("{} has been removed", port.name);
        into.push(Input::PortRemoved(port.id, hardware.device().into()));
        let Some(claim) = port.claim.get() else { return };
        if let Some(mads) = &claim.mads {
            self.poller.unwatch(&**mads);
        }
        if let Some(subnet) = &claim.subnet {
            self.poller.unwatch(&*subnet.mads);
            let gone = || crate::Error::DeviceRemoved;
            into.extend(subnet.give_up().into_iter().filter_map(|outcome| match outcome {
                Outcome::Paths(id, _) => Some(Input::Path(id, Err(gone()))),
                Outcome::Group(id, address, _) => Some(Input::Group(id, address, Err(gone()))),
                Outcome::Resolved(id, _) => Some(Input::Resolved(id, Err(gone()))),
                Outcome::Node => None,
            }));
        }
    }
}
