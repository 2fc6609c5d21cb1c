//! Follows devices and addresses that come and go, and the asynchronous events of each port.
//!
//! It empties the caches, updates the SA client and our IPoIB interfaces, and gives the owner an
//! [`Input`] for each change that affects connections.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::addr::Change;
use ibcm_cm_core::PortId;

use super::LocalHost;
use crate::Input;
use crate::outcome::Outcome;
use crate::port::{Kind, Port};
use crate::port_cache::Changes;

/// The first pause between scans for devices, and the limit up to which it doubles. One scan is not
/// enough: a new device's nodes appear one by one, and udev grants the rights later.
const PAUSES: [Duration; 2] = [Duration::from_millis(20), Duration::from_secs(3)];

impl LocalHost {
    /// Sets the list of ports of a broker's client, after the broker's list has changed.
    pub fn borrow(&self, numbers: Vec<(PortId, String)>) {
        self.selection.lock().numbers = numbers;
        self.scan_soon();
    }

    /// Makes the host claim each port that appears from now on, as it does for a wildcard listener.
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
        let ports = self.ports();
        ports.iter().filter(|port| !port.is_infiniband).for_each(|port| port.cache.forget_all());
        for (_, subnet) in ports.subnets() {
            subnet.with(|state, _| state.interfaces.iter_mut().for_each(|own| own.kernel.forget()));
        }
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

    /// Acts on what a port's events have reported, or polls a port whose time has come.
    pub(super) fn follow_port(&self, port: &Port, into: &mut Vec<Input>) {
        let claim = port.claim.get();
        let subnet = claim.and_then(|claim| claim.subnet.as_ref());
        let is_poll_due = subnet.is_some_and(|subnet| subnet.take_poll());
        if !is_poll_due && !port.cache.has_changes() {
            return;
        }
        let changes = port.cache.take_changes();
        if changes.contains(Changes::FATAL) {
            return self.fail_device(port.kind.device_name(), into);
        }
        if is_poll_due {
            port.cache.forget_status();
        }
        if changes.contains(Changes::TABLES) {
            self.epoch.expire();
        }
        if changes.contains(Changes::ACTIVE) && claim.is_none() {
            self.scan_soon();
        }
        if changes.intersects(Changes::PKEYS | Changes::ACTIVE) && port.is_infiniband {
            into.push(Input::PkeysChanged(port.id));
        }
        let Some((claim, subnet)) = claim.zip(subnet) else { return };
        port.update_subnet(subnet);
        if changes.contains(Changes::REREGISTER) {
            subnet.with(|state, now| state.client.sm_restarted(now));
        } else if changes.contains(Changes::PKEYS) {
            subnet.with(|state, now| state.partitions_changed(now));
        }
        if let Err(cause) = self.update_interfaces(port, claim, subnet) {
            subnet.poll_again();
            if !changes.is_empty() {
                tracing::warn!("no ARP or ND on {} for now: {cause}", port.name);
            }
        }
    }

    /// Removes a device's ports after a fatal event. If the device recovers, it is found as a new
    /// one.
    fn fail_device(&self, name: &str, into: &mut Vec<Input>) {
        let before = self.ports();
        let is_failed = |port: &&Arc<Port>| port.kind.device_name() == name;
        *self.ports.lock() = before.iter().filter(|port| !is_failed(port)).cloned().collect();
        before.iter().filter(is_failed).for_each(|port| self.remove_port(port, into));
        self.scan_soon();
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

    /// Stops watching a port, and fails its pending queries. Its descriptors close when the last
    /// thread that is using it lets go.
    fn remove_port(&self, port: &Port, into: &mut Vec<Input>) {
        port.cache.close();
        // The port was found before its verbs node appeared and is only being replaced, so there is
        // no removal to report.
        if matches!(port.kind, Kind::Hardware(_)) && port.incarnation.get().is_none() {
            return;
        }
        self.epoch.advance();
        tracing::info!("{} has been removed", port.name);
        into.push(Input::PortRemoved(port.id, port.kind.device_name().into()));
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
