//! Following devices and addresses that come and go.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::addr::Change;
use ibcm_cm_core::PortId;
use rustix::event::epoll;

use super::LocalHost;
use crate::port::{Kind, Port};
use crate::subnet::Outcome;
use crate::{Host, Input, News};

/// A new device's nodes come one by one, and udev then grants the rights. So we look again, after
/// pauses that double from the first to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(20), Duration::from_secs(3)];

impl LocalHost {
    /// For a host that borrows its ports: the broker has these now.
    pub fn borrow(&self, numbers: Vec<(PortId, String)>) {
        self.selection.lock().numbers = numbers;
        self.look_soon();
        self.wake();
    }

    /// Has it claim each port that comes from now on, as it does while a wildcard is listened on.
    pub fn claim_new_ports(&self) {
        self.claims_all.get_or_init(|| ());
    }

    pub(super) fn look_soon(&self) {
        *self.next_look.lock() = Some((Instant::now(), PAUSES[0]));
    }

    pub(super) fn read_changes(&self) {
        for change in self.roce.calm.take_changes() {
            match change {
                // Another interface may have it too.
                Change::AddressRemoved(ip) if !self.roce.routes.still_has(ip) => {
                    self.news.lock().push(News::AddressRemoved(ip));
                }
                Change::Failover(bond) => self.news.lock().push(News::Failover(bond)),
                Change::Devices => self.look_soon(),
                _ => {}
            }
        }
    }

    pub(super) fn look_if_due(&self, into: &mut Vec<Input>) {
        let due = self.next_look.lock().take_if(|(due, _)| *due <= Instant::now());
        let Some((_, pause)) = due.filter(|_| self.roce.calm.is_watching()) else { return };
        let is_last = pause > PAUSES[1];
        *self.next_look.lock() = (!is_last).then(|| (Instant::now() + pause, 2 * pause));

        let before = self.ports();
        let Ok(now) = self.selection.lock().find(&before) else { return };
        *self.ports.lock() = now.clone();
        for gone in before.iter().filter(|old| !now.iter().any(|port| Arc::ptr_eq(port, old))) {
            self.let_go(gone, into);
        }
        if self.claims_all.get().is_none() && !self.numbers.lock().has_wildcard_listener() {
            return;
        }
        for port in
            now.iter().filter(|port| port.claim.get().is_none() && port.incarnation.get().is_some())
        {
            match self.claim(port) {
                Ok(_) => self.news.lock().push(News::PortAdded(port.id)),
                Err(cause) if is_last => tracing::warn!("leaving a port out: {cause}"),
                Err(_) => {}
            }
        }
    }

    /// Its descriptors close with the last thread that is using it.
    fn let_go(&self, port: &Port, into: &mut Vec<Input>) {
        // It has only got its verbs node, which is no loss.
        let (Kind::Hardware(hardware), Some(_)) = (&port.kind, port.incarnation.get()) else {
            return;
        };
        self.roce.calm.disturb();
        tracing::info!("{} has been removed", port.name);
        self.news.lock().push(News::PortRemoved(port.id, hardware.device().into()));
        let Some(claim) = port.claim.get() else { return };
        claim.mads.as_ref().map(|mads| epoll::delete(&self.epoll, &**mads));
        if let Some(subnet) = &claim.subnet {
            epoll::delete(&self.epoll, &*subnet.mads).ok();
            let gone = || crate::Error::DeviceRemoved;
            into.extend(subnet.give_up().into_iter().map(|outcome| match outcome {
                Outcome::Paths(id, _) => Input::Path(id, Err(gone())),
                Outcome::Group(id, address, _) => Input::Group(id, address, Err(gone())),
                Outcome::Resolved(id, _) => Input::Resolved(id, Err(gone())),
            }));
        }
    }
}
