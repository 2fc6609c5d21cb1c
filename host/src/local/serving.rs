//! What a broker needs besides the [`Host`] trait, to serve this host to others without waiting.

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use ibcm_cm_core::id::{Binding, IbAddress};
use ibcm_cm_core::{LocalPort, PortId};
use ibcm_mad::Gid;
use ibcm_mad::port::PortTables;

use super::LocalHost;
#[cfg(doc)]
use crate::Host;
use crate::outbox::Outbox;
use crate::{PortReport, Result};

impl LocalHost {
    /// Whether all of its ports are RoCE.
    pub fn is_all_roce(&self) -> bool {
        !self.ports().iter().any(|port| port.is_infiniband)
    }

    /// Takes a port's CM class, if it is not ours yet.
    pub fn claim_port(&self, port: PortId) -> Result<LocalPort> {
        Ok(self.claim(&*self.port(port)?)?.local)
    }

    /// A port's tables.
    pub fn tables(&self, port: PortId) -> Result<Arc<dyn PortTables>> {
        Ok(self.port(port)?.shared_tables())
    }

    /// Like [`Host::survey`], for some ports.
    pub fn survey_of(&self, wanted: &[PortId]) -> Vec<PortReport> {
        let _no_claim_meanwhile = self.wrappers.lock();
        let all = self.ports();
        let ports = all.iter().filter(|port| wanted.contains(&port.id));
        ports.map(|port| port.report(self.resolvers.addresses_of(&self.ports(), port))).collect()
    }

    /// Whether a request may say that it comes from this GID and IP address of a port.
    pub fn has_source(&self, port: PortId, gid: Gid, ip: Option<IpAddr>) -> bool {
        let Ok(own) = self.port(port) else { return false };
        let has_ip = |ip: IpAddr| match own.is_infiniband {
            true => self.owner(ip.into()).is_ok_and(|owner| owner.id == port),
            false => Gid::from(ip) == gid,
        };
        let has_gid = self.owner(IbAddress::new(gid, 0).into()).is_ok_and(|own| own.id == port);
        (has_gid || own.entry(gid).is_some()) && ip.is_none_or(has_ip)
    }

    /// Takes again what an earlier broker had set aside, even if the address has gone since.
    pub fn restore(&self, binding: &Binding, listens: bool) -> Result<()> {
        let mut numbers = self.numbers.lock();
        numbers.hold(*binding)?;
        if listens { numbers.listen(binding) } else { Ok(()) }
    }

    /// That one of [`Host::losses`], for which no device is asked.
    pub fn unsent(&self) -> u64 {
        self.unsent.load(Relaxed)
    }

    /// How many MADs wait to be sent.
    pub fn backlog(&self) -> usize {
        self.outbox.get().map_or(0, Outbox::backlog)
    }

    /// Waits, at most until `deadline`, for the MADs that are ready to go to have gone.
    pub fn drain(&self, deadline: Instant) {
        self.outbox.get().inspect(|outbox| outbox.flush(deadline));
    }

    /// When [`Host::receive`] has work, even if the descriptor is not readable.
    pub fn next_deadline(&self) -> Option<Instant> {
        let (ports, look) = (self.ports(), self.next_look.lock().map(|(due, _)| due));
        let queries_due = ports.subnets().filter_map(|(_, subnet)| subnet.next_deadline());
        queries_due.chain(self.neighbours.lock().next_deadline()).chain(look).min()
    }
}

impl AsFd for LocalHost {
    /// It is readable while [`Host::receive`] has input.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
