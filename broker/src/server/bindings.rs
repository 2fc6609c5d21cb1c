//! Binds, leases and frees port numbers for clients.
//!
//! The `LocalHost` decides whether an address is free. This module adds permissions and quotas,
//! tells the router about listeners, and records each binding in the journal.

use ibcm_cm_core::id::{Address, Binding, Sharing};
use ibcm_host::{Error, ErrorKind};
use ibcm_mad::ServiceId;
use ibcm_mad::cm::PortSpace;

use super::Server;
use super::conn::Violation;
use super::journal::{Bound, Key, Value};
use super::quotas::{BINDINGS, SHARERS};
use crate::Slot;
use crate::leases::{BLOCK, is_leasable};
use crate::protocol::{FromBroker, WireError};

const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

pub(super) fn not_its_port(address: Address) -> WireError {
    let cause = format!(
        "{address} leads to a port that this process has not chosen, or that ibcmd does not serve"
    );
    WireError::new(ErrorKind::NoGid, cause)
}

impl Server {
    pub(super) fn bind(
        &mut self,
        slot: Slot,
        address: Address,
        space: PortSpace,
        sharing: Sharing,
    ) -> Result<Binding, WireError> {
        let client = self.client(slot);
        // Linux's `cma_use_port` also restricts these ports, though by `CAP_NET_BIND_SERVICE`.
        if client.identity.uid != 0
            && !address.wants_port()
            && address.port() < FIRST_UNPRIVILEGED_PORT
        {
            let cause = format!("ports below {FIRST_UNPRIVILEGED_PORT} are root's; choose another");
            return Err(WireError::new(ErrorKind::PermissionDenied, cause));
        }
        let uid = client.identity.uid;
        if BINDINGS.room(&self.clients, slot, |it| it.binding_count).is_err() {
            let siblings = self.clients.iter().filter(|(_, it)| it.identity.uid == uid);
            for holder in siblings.map(|(&slot, _)| slot).collect::<Vec<_>>() {
                self.revoke_unused(holder, None);
            }
            BINDINGS.room(&self.clients, slot, |it| it.binding_count)?;
        }
        let service = address.service_id(space);
        SHARERS.room(&self.clients, slot, |it| it.services.get(&service).map_or(0, Vec::len))?;
        self.host.reread_port_range();
        let binding = self.host.bind(address, space, sharing).or_else(|cause| {
            if !matches!(cause, Error::AddressInUse(_) | Error::NoFreePort) {
                return Err(cause);
            }
            // Its holder may have died since we last looked, or may only have it on lease.
            self.check_liveness();
            let wanted = (!address.wants_port()).then(|| address.service_id(space));
            for holder in self.clients.keys().copied().collect::<Vec<_>>() {
                self.revoke_unused(holder, wanted);
            }
            self.host.bind(address, space, sharing)
        })?;
        if binding.port.is_some_and(|port| !self.client(slot).identity.ports.contains(&port)) {
            self.host.release(&binding);
            return Err(not_its_port(address));
        }
        self.hold(slot, Bound { binding, listens: false, since: self.now, is_confirmed: true });
        Ok(binding)
    }

    /// Binds a block of ephemeral ports, as far as they are free and within the client's quota.
    pub(super) fn lease(
        &mut self,
        slot: Slot,
        wildcard: Address,
        space: PortSpace,
    ) -> Result<(), Violation> {
        let (client, sharing) = (self.client(slot), Sharing::default());
        if client.leases.is_none() || !is_leasable(wildcard, space, sharing) {
            return Err("it asked for a lease that there cannot be".into());
        }
        let mut ports = Vec::new();
        self.host.reread_port_range();
        for _ in
            0..BLOCK.min(BINDINGS.room(&self.clients, slot, |it| it.binding_count).unwrap_or(0))
        {
            let Ok(binding) = self.host.bind(wildcard, space, sharing) else { break };
            self.hold(slot, Bound { binding, listens: false, since: self.now, is_confirmed: true });
            self.client(slot).leases.iter().for_each(|leases| leases.grant(&binding));
            ports.push(binding.service_id.port());
        }
        // The journal is written first, so that what the client is told survives a restart.
        self.flush();
        self.send_to_client(slot, &FromBroker::Leased(wildcard, space, ports));
        Ok(())
    }

    /// Frees the ports that a client has on lease and is not using: one service's, or all.
    fn revoke_unused(&mut self, slot: Slot, only: Option<ServiceId>) {
        let client = &self.clients[&slot];
        let Some(leases) = &client.leases else { return };
        let services: Vec<_> = match only {
            Some(service) => client.services.get(&service).into_iter().collect(),
            None => client.services.values().collect(),
        };
        let bindings = services.into_iter().flatten().map(|bound| bound.binding);
        for binding in bindings.filter(|binding| leases.revoke(binding)).collect::<Vec<_>>() {
            self.release(slot, &binding);
        }
    }

    pub(super) fn hold(&mut self, slot: Slot, bound: Bound) {
        if bound.listens {
            self.router.listen(slot, bound.binding);
        }
        self.client(slot).binding_count += 1;
        self.change_service(slot, bound.binding.service_id, |all| all.push(bound));
    }

    pub(super) fn listen(&mut self, slot: Slot, binding: &Binding) -> Result<(), WireError> {
        let unbound = || WireError::new(ErrorKind::WrongState, "ibcmd has no such binding");
        let (index, bound) = self.find_binding(slot, binding).ok_or_else(unbound)?;
        if !bound.listens {
            self.host.listen(binding)?;
            self.router.listen(slot, *binding);
            // A leased port was bound long before its client took it.
            let since = self.now;
            self.change_service(slot, binding.service_id, |all| {
                (all[index].listens, all[index].since) = (true, since)
            });
        }
        Ok(())
    }

    pub(super) fn release(&mut self, slot: Slot, binding: &Binding) {
        if let Some((index, &Bound { listens, .. })) = self.find_binding(slot, binding) {
            if listens {
                self.reopening.note_closed(
                    slot,
                    self.clients[&slot].identity.uid,
                    binding.service_id,
                );
            }
            self.change_service(slot, binding.service_id, |all| _ = all.remove(index));
            self.client(slot).binding_count -= 1;
            self.router.stop_listening(slot, binding);
            self.host.release(binding);
        }
    }

    /// Finds a client's binding and its index. Among equal bindings it prefers an unconfirmed one.
    fn find_binding(&self, slot: Slot, binding: &Binding) -> Option<(usize, &Bound)> {
        let all = self.clients.get(&slot)?.services.get(&binding.service_id)?.iter().enumerate();
        all.filter(|(_, bound)| bound.binding == *binding)
            .min_by_key(|(_, bound)| bound.is_confirmed)
    }

    fn change_service(
        &mut self,
        slot: Slot,
        service: ServiceId,
        change: impl FnOnce(&mut Vec<Bound>),
    ) {
        let services = &mut self.client(slot).services;
        let mut all = services.remove(&service).unwrap_or_default();
        change(&mut all);
        services.extend((!all.is_empty()).then_some((service, all)));
        self.unstored_services.insert((slot, service));
    }

    pub(super) fn store_services(&mut self) {
        if self.unstored_services.is_empty() {
            return;
        }
        for (slot, service) in std::mem::take(&mut self.unstored_services) {
            let all = self.clients.get(&slot).and_then(|client| client.services.get(&service));
            self.journal
                .set(Key::Service(slot, service), all.cloned().map(Value::Service).as_ref());
        }
    }

    /// Handles `StillBound`: confirms the journal's binding, or binds anew if there is none.
    pub(super) fn confirm_binding(&mut self, slot: Slot, binding: Binding, listens: bool) {
        let known = self.find_binding(slot, &binding).filter(|(_, bound)| !bound.is_confirmed);
        let held = match known {
            Some((index, _)) => {
                self.change_service(slot, binding.service_id, |all| all[index].is_confirmed = true);
                Ok(binding)
            }
            None => {
                let space = PortSpace::from((binding.service_id.0 >> 16) as u16);
                self.bind(slot, binding.address, space, binding.sharing)
            }
        };
        if let Err(error) =
            held.and_then(|held| if listens { self.listen(slot, &held) } else { Ok(()) })
        {
            let pid = self.client(slot).identity.pid;
            let (address, cause) = (binding.address, error.cause);
            self.refusals.log(format_args!("process {pid} has lost {address}: {cause}"));
        }
    }
}
