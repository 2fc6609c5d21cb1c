//! A client's port numbers and groups.

use std::task::Poll;
use std::time::Duration;

use ibcm_cm_core::id::{Address, Binding, IdKey, Sharing};
use ibcm_host::{ErrorKind, JoinRequest};
use ibcm_mad::ServiceId;
use ibcm_mad::cm::PortSpace;
use ibcm_mcast::Group;

use super::Server;
use super::claims::{Bound, Key, Value};
use super::lines::Offence;
use crate::Slot;
use crate::leases::{BLOCK, is_leasable};
use crate::protocol::{Fault, FromBroker};

const MAX_BINDINGS: usize = 16_384;
/// IDs that share a port number by `reuse_address`, or on different addresses.
const MAX_BINDINGS_PER_SERVICE: usize = 1024;
const MAX_GROUPS: usize = 4096;
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;
const REJOIN_PATIENCE: Duration = Duration::from_secs(60);

pub(super) struct Joined {
    /// What the host knows it by.
    pub key: IdKey,
    pub joining: JoinRequest,
    pub group: Option<Group>,
    pub since: Duration,
    /// False from a restart until its client names it.
    pub is_confirmed: bool,
}

pub(super) fn over_quota(what: &str, most: usize) -> Fault {
    Fault::new(
        ErrorKind::OutOfResources,
        format!("ibcmd allows a process {most} {what}; close some"),
    )
}

pub(super) fn not_its_port(address: Address) -> Fault {
    let cause = format!(
        "{address} leads to a port that this process has not chosen, or that ibcmd does not serve"
    );
    Fault::new(ErrorKind::NoGid, cause)
}

impl Server {
    pub(super) fn bind(
        &mut self,
        slot: Slot,
        address: Address,
        space: PortSpace,
        sharing: Sharing,
    ) -> Result<Binding, Fault> {
        let member = self.member(slot);
        if member.identity.uid != 0
            && !address.wants_port()
            && address.port() < FIRST_UNPRIVILEGED_PORT
        {
            let cause = format!("ports below {FIRST_UNPRIVILEGED_PORT} are root's; choose another");
            return Err(Fault::new(ErrorKind::PermissionDenied, cause));
        }
        if member.binding_count >= MAX_BINDINGS {
            self.revoke_unused(slot, None);
        }
        let member = self.member(slot);
        if member.binding_count >= MAX_BINDINGS {
            return Err(over_quota("bound addresses", MAX_BINDINGS));
        }
        if member
            .services
            .get(&address.service_id(space))
            .is_some_and(|all| all.len() >= MAX_BINDINGS_PER_SERVICE)
        {
            return Err(over_quota("IDs on one port number", MAX_BINDINGS_PER_SERVICE));
        }
        let binding = self.host.bind(address, space, sharing).or_else(|_| {
            // Its holder may have died since we last looked, or may only have it on lease.
            self.call_the_roll();
            let wanted = (!address.wants_port()).then(|| address.service_id(space));
            for holder in self.members.keys().copied().collect::<Vec<_>>() {
                self.revoke_unused(holder, wanted);
            }
            self.host.bind(address, space, sharing)
        })?;
        if binding.port.is_some_and(|port| !self.member(slot).identity.ports.contains(&port)) {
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
    ) -> Result<(), Offence> {
        let (member, sharing) = (self.member(slot), Sharing::default());
        if member.leases.is_none() || !is_leasable(wildcard, space, sharing) {
            return Err("it asked for a lease that there cannot be".into());
        }
        let mut ports = Vec::new();
        for _ in 0..BLOCK.min(MAX_BINDINGS.saturating_sub(member.binding_count)) {
            let Ok(binding) = self.host.bind(wildcard, space, sharing) else { break };
            self.hold(slot, Bound { binding, listens: false, since: self.now, is_confirmed: true });
            self.member(slot).leases.iter().for_each(|leases| leases.grant(&binding));
            ports.push(binding.service_id.port());
        }
        // What the client is told must outlast us.
        self.pass_on();
        self.tell(slot, &FromBroker::Leased(wildcard, space, ports));
        Ok(())
    }

    /// Frees the ports that a client has on lease and is not using: one service's, or all.
    fn revoke_unused(&mut self, slot: Slot, only: Option<ServiceId>) {
        let member = &self.members[&slot];
        let Some(leases) = &member.leases else { return };
        let services: Vec<_> = match only {
            Some(service) => member.services.get(&service).into_iter().collect(),
            None => member.services.values().collect(),
        };
        let bindings = services.into_iter().flatten().map(|bound| bound.binding);
        for binding in bindings.filter(|binding| leases.revoke(binding)).collect::<Vec<_>>() {
            self.release(slot, &binding);
        }
    }

    pub(super) fn hold(&mut self, slot: Slot, bound: Bound) {
        if bound.listens {
            self.switchboard.listen(slot, bound.binding);
        }
        self.member(slot).binding_count += 1;
        self.change_service(slot, bound.binding.service_id, |all| all.push(bound));
    }

    pub(super) fn listen(&mut self, slot: Slot, binding: &Binding) -> Result<(), Fault> {
        let unbound = || Fault::new(ErrorKind::WrongState, "ibcmd has no such binding");
        let (place, bound) = self.find_binding(slot, binding).ok_or_else(unbound)?;
        if !bound.listens {
            self.host.listen(binding)?;
            self.switchboard.listen(slot, *binding);
            // A leased port was bound long before its client took it.
            let since = self.now;
            self.change_service(slot, binding.service_id, |all| {
                (all[place].listens, all[place].since) = (true, since)
            });
        }
        Ok(())
    }

    pub(super) fn release(&mut self, slot: Slot, binding: &Binding) {
        if let Some((place, &Bound { listens, .. })) = self.find_binding(slot, binding) {
            if listens {
                self.reopening.note_closed(slot, binding.service_id);
            }
            self.change_service(slot, binding.service_id, |all| _ = all.remove(place));
            self.member(slot).binding_count -= 1;
            self.switchboard.stop_listening(slot, binding);
            self.host.release(binding);
        }
    }

    /// Of several that are alike, an unconfirmed one.
    fn find_binding(&self, slot: Slot, binding: &Binding) -> Option<(usize, &Bound)> {
        let all = self.members.get(&slot)?.services.get(&binding.service_id)?.iter().enumerate();
        all.filter(|(_, bound)| bound.binding == *binding)
            .min_by_key(|(_, bound)| bound.is_confirmed)
    }

    fn change_service(
        &mut self,
        slot: Slot,
        service: ServiceId,
        change: impl FnOnce(&mut Vec<Bound>),
    ) {
        let services = &mut self.member(slot).services;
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
            let all = self.members.get(&slot).and_then(|member| member.services.get(&service));
            self.claims.set(Key::Service(slot, service), all.cloned().map(Value::Service).as_ref());
        }
    }

    pub(super) fn confirm_binding(&mut self, slot: Slot, binding: Binding, listens: bool) {
        let known = self.find_binding(slot, &binding).filter(|(_, bound)| !bound.is_confirmed);
        let held = match known {
            Some((place, _)) => {
                self.change_service(slot, binding.service_id, |all| all[place].is_confirmed = true);
                Ok(binding)
            }
            None => {
                let space = PortSpace::from((binding.service_id.0 >> 16) as u16);
                self.bind(slot, binding.address, space, binding.sharing)
            }
        };
        if let Err(fault) =
            held.and_then(|held| if listens { self.listen(slot, &held) } else { Ok(()) })
        {
            let pid = self.member(slot).identity.pid;
            let (address, cause) = (binding.address, fault.cause);
            self.refusals.log(format_args!("process {pid} has lost {address}: {cause}"));
        }
    }

    pub(super) fn join(
        &mut self,
        slot: Slot,
        id: IdKey,
        joining: JoinRequest,
        patience: Duration,
        since: Duration,
    ) -> Result<Poll<Group>, Fault> {
        self.leave(slot, id, joining.group);
        let member = self.member(slot);
        if !member.identity.ports.contains(&joining.port) {
            return Err(not_its_port(joining.local));
        }
        if member.groups.len() >= MAX_GROUPS {
            return Err(over_quota("memberships", MAX_GROUPS));
        }
        let key = IdKey::from(self.next_number());
        // First, so that a broker that dies now leaves no membership at the SA.
        self.claims.set(Key::Group(slot, id, joining.group), Some(&Value::Group(joining, since)));
        self.pass_on();
        let answer = self.host.join(key, &joining, patience).inspect_err(|_| {
            self.claims.set(Key::Group(slot, id, joining.group), None);
        })?;
        let group = if let Poll::Ready(group) = answer { Some(group) } else { None };
        self.askers.insert(key, (slot, id));
        let joined = Joined { key, joining, group, since, is_confirmed: true };
        self.group_count += 1;
        self.member(slot).groups.insert((id, joining.group), joined);
        Ok(answer)
    }

    pub(super) fn rejoin(&mut self, slot: Slot, id: IdKey, joining: JoinRequest, since: Duration) {
        if let Err(fault) = self.join(slot, id, joining, REJOIN_PATIENCE, since) {
            self.claims.set(Key::Group(slot, id, joining.group), None);
            self.tell(slot, &FromBroker::Group(id, joining.group, Err(fault)));
        }
    }

    pub(super) fn confirm_group(&mut self, slot: Slot, id: IdKey, joining: JoinRequest) {
        match self.member(slot).groups.get_mut(&(id, joining.group)) {
            Some(joined) => joined.is_confirmed = true,
            None => self.rejoin(slot, id, joining, self.now),
        }
        // It may have moved, or the first answer may have been lost. The client can tell.
        if let Some(group) =
            self.member(slot).groups.get(&(id, joining.group)).and_then(|it| it.group)
        {
            self.tell(slot, &FromBroker::Group(id, joining.group, Ok(group)));
        }
    }

    pub(super) fn leave(&mut self, slot: Slot, id: IdKey, group: Address) {
        if let Some(joined) = self.member(slot).groups.remove(&(id, group)) {
            self.group_count -= 1;
            self.askers.remove(&joined.key);
            self.host.leave(joined.key, group);
            self.claims.set(Key::Group(slot, id, group), None);
        }
    }

    /// Drops all that a client has, or else what it has not confirmed.
    pub(super) fn drop_holdings(&mut self, slot: Slot, all: bool) {
        let Some(member) = self.members.get(&slot) else { return };
        let bindings =
            member.services.values().flatten().filter(|bound| all || !bound.is_confirmed);
        let bindings: Vec<_> = bindings.map(|bound| bound.binding).collect();
        let groups = member.groups.iter().filter(|(_, joined)| all || !joined.is_confirmed);
        let groups: Vec<_> = groups.map(|(&name, _)| name).collect();
        bindings.iter().for_each(|binding| self.release(slot, binding));
        groups.into_iter().for_each(|(id, group)| self.leave(slot, id, group));
    }
}
