//! Binding and listening: the host's part of `rdma_bind_addr` and `rdma_listen`.
//!
//! These methods find the port that has an address and claim it. `port_space` keeps the table of
//! port numbers.

use std::net::SocketAddr;

use ibcm_cm_core::PortId;
use ibcm_cm_core::id::{Address, Binding, Sharing};
use ibcm_mad::cm::PortSpace;

use super::LocalHost;
use crate::Result;
use crate::addr::ResolveError;
use crate::port::{Kind, Port};

fn is_loopback(address: Address) -> bool {
    address.ip().is_some_and(|ip| ip.is_loopback())
}

impl LocalHost {
    /// Reserves an address and a port number. Port 0 picks a free one.
    pub fn bind(&self, address: Address, space: PortSpace, sharing: Sharing) -> Result<Binding> {
        let port = match (!address.is_wildcard()).then(|| self.owner(address)).transpose() {
            Err(_) if is_loopback(address) => None,
            owner => owner?,
        };
        if let (Some(port), Address::Ip(ours)) = (&port, address)
            && self.is_of_other_namespace(port, ours)
        {
            return Err(ResolveError::OtherNamespace(ours.ip()).into());
        }
        self.numbers.lock().take(address, space, port.map(|port| port.id), sharing)
    }

    /// Makes the next bind to port 0 read `ip_local_port_range` again.
    pub fn reread_port_range(&self) {
        self.numbers.lock().forget_range();
    }

    /// Whether an address in a port's GID table belongs to another network namespace.
    pub(super) fn is_of_other_namespace(&self, port: &Port, address: SocketAddr) -> bool {
        let is_roce = matches!(port.kind, Kind::Hardware(_)) && !port.is_infiniband;
        is_roce && !self.roce.routes.has_address(address)
    }

    /// Claims the ports that a binding covers, so that its requests arrive, and marks it as
    /// listening.
    pub fn listen(&self, binding: &Binding) -> Result<()> {
        // Among soft devices on loopback, the address may be another device's. That is an error,
        // because no request would ever arrive.
        if binding.is_loopback() && self.has_loopback_peers {
            self.owner(binding.address)?;
        }
        let ports = self.ports();
        binding.port.map(|id| ports.by_id(id)).transpose()?;
        let covered = ports.iter().filter(|port| binding.port.is_none_or(|id| id == port.id));
        let (claimed, mut failures): (Vec<_>, Vec<_>) =
            covered.map(|port| self.claim(port)).partition(Result::is_ok);
        if claimed.is_empty() && !failures.is_empty() {
            return failures.swap_remove(0).map(drop);
        }
        for failure in failures.into_iter().filter_map(Result::err) {
            tracing::warn!("listening on the other ports only: {failure}");
        }
        self.numbers.lock().listen(binding)
    }

    /// Frees a binding.
    pub fn release(&self, binding: &Binding) {
        self.numbers.lock().free(binding);
    }

    /// Reserves again a binding from an earlier broker, even if its address has gone since.
    pub fn restore(&self, binding: &Binding, listens: bool) -> Result<()> {
        let mut numbers = self.numbers.lock();
        numbers.hold(*binding)?;
        if listens { numbers.listen(binding) } else { Ok(()) }
    }

    /// Replaces a wildcard or loopback peer with one of our own addresses. Any other peer is
    /// returned as it is.
    pub fn effective_peer(&self, peer: Address) -> Address {
        if self.means_us(peer) { self.effective_peer_on(&self.port_ids(), peer) } else { peer }
    }

    /// [`effective_peer`](Self::effective_peer) among some ports.
    pub fn effective_peer_on(&self, ports: &[PortId], peer: Address) -> Address {
        let ours = self.means_us(peer).then(|| self.first_address_on(ports, peer.wildcard()).ok());
        ours.flatten()
            .filter(|ours| ours.wildcard() == peer.wildcard())
            .map_or(peer, |ours| ours.with_port(peer.port()))
    }

    fn means_us(&self, peer: Address) -> bool {
        peer.ip().is_some() && peer.is_wildcard() || is_loopback(peer) && !self.has_loopback_peers
    }
}
