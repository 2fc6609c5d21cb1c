//! Checks that an alternate path in a REQ or LAP leads to the peer that sent it, on InfiniBand.
//!
//! Without the check, a peer could aim our queue pair at a third host. The GID and GUID in a
//! request can be forged, so the subnet administrator is asked which node has each of the two LIDs.
//! `receiving` holds the MAD until the answers are in.

use std::task::{Poll, ready};

use ibcm_cm_core::id::Arrival;
use ibcm_cm_core::{Link, PortId, lap_path_back};
use ibcm_mad::cm::{LoadAlternatePath, RejectReason};
use ibcm_mad::port::{MadAddress, PortTables};
use ibcm_mad::{Guid, Lid, Mtu, Path};

use super::LocalHost;
use crate::port::Port;
use crate::{Result, infiniband};

impl LocalHost {
    /// The link along an alternate path that a MAD names. A path to another subnet has no LIDs. If
    /// it starts at the MAD's own port, it takes the MAD's, as in Linux's `cm_process_routed_req`.
    pub(super) fn link_back(&self, port: &Port, from: &MadAddress, mut path: Path) -> Result<Link> {
        if port.entry(path.source).is_some() {
            infiniband::fill_in_lids(&mut path, &port.cache.status()?, from);
        }
        self.link(&path.into())
    }

    /// Returns `link` if it leads to the node that sent the MAD, and otherwise `None`.
    pub(super) fn if_to_sender(
        &self,
        port: &Port,
        from: &MadAddress,
        link: Link,
    ) -> Poll<Option<Link>> {
        // Beyond a router, both LIDs are the router's, and only the GID tells hosts apart.
        let is_same_gid = from.vector.global.is_some_and(|it| it.gid == link.path.destination);
        if link.path.hop_limit > 1 && !is_same_gid {
            return Poll::Ready(None);
        }
        let ends = [(port.id, from.vector.lid), (link.port.id, link.path.destination_lid)];
        if ends[0] == ends[1] {
            return Poll::Ready(Some(link));
        }
        let [sender, other] = ends.map(|(port, lid)| self.node_at(port, lid));
        let (sender, other) = (ready!(sender), ready!(other));
        Poll::Ready((sender.is_some() && sender == other).then_some(link))
    }

    /// Checks a LAP. The result is `Ok` only if its path leads to its sender.
    pub(super) fn lap_arrival(
        &self,
        port: &Port,
        from: &MadAddress,
        lap: &LoadAlternatePath,
    ) -> Poll<Result<Arrival, RejectReason>> {
        let largest_mtu = Mtu::Bytes4096;
        let path = lap_path_back(&lap.path, port.usual_pkey(), largest_mtu);
        let link = match self.link_back(port, from, path) {
            Ok(link) => ready!(self.if_to_sender(port, from, link)),
            Err(_) => None,
        };
        let arrival =
            link.map(|link| Arrival { link, alternate: Some(link), ip: None, largest_mtu });
        Poll::Ready(arrival.ok_or(RejectReason::InvalidAlternateGid))
    }

    fn node_at(&self, port: PortId, lid: Lid) -> Poll<Option<Guid>> {
        let ports = self.ports();
        let Some((port, subnet)) = ports.subnets().find(|(own, _)| own.id == port) else {
            return Poll::Ready(None);
        };
        port.update_subnet(subnet);
        let node = subnet.with(|state, now| state.node(now, lid));
        if node.is_pending() {
            // The background thread has a new deadline to keep.
            self.poller.wake();
        }
        node
    }
}
