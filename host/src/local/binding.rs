//! Taking and freeing local addresses and port numbers.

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
    /// Sets an address and port aside; port 0 picks a free one.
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

    /// Has the next port that is picked come from the host's range as it is now.
    pub fn reread_port_range(&self) {
        self.numbers.lock().forget_range();
    }

    /// For an address that is in a port's GID table.
    pub(super) fn is_of_other_namespace(&self, port: &Port, address: SocketAddr) -> bool {
        let is_roce = matches!(port.kind, Kind::Hardware(_)) && !port.is_infiniband;
        is_roce && !self.roce.routes.has_address(address)
    }

    /// Sees to it that requests for a binding arrive.
    pub fn listen(&self, binding: &Binding) -> Result<()> {
        // It is the address of some other soft device, and nothing would ever arrive.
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

    /// Takes again what an earlier broker had set aside, even if the address has gone since.
    pub fn restore(&self, binding: &Binding, listens: bool) -> Result<()> {
        let mut numbers = self.numbers.lock();
        numbers.hold(*binding)?;
        if listens { numbers.listen(binding) } else { Ok(()) }
    }

    /// The address of ours that a wildcard or loopback address means as a peer, or else `peer`.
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
