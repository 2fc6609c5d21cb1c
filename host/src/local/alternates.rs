//! Whether an alternate path that a peer names leads to that peer, on InfiniBand.
//!
//! Otherwise a client could aim our queue pair at a third host. The path's GID and the GUID in a
//! request are only the peer's word, so the subnet administrator is asked about the two LIDs.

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
    /// The link along an alternate path that a MAD names. One to another subnet names no LIDs, so
    /// on the MAD's own port it takes those that the MAD came by, as Linux does.
    pub(super) fn link_back(&self, port: &Port, from: &MadAddress, mut path: Path) -> Result<Link> {
        if port.entry(path.source).is_some() {
            infiniband::fill_in_lids(&mut path, &port.cache.status()?, from);
        }
        self.link(&path.into())
    }

    /// Gives a link back if it leads to the node from which a MAD has come.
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

    /// For a LAP, an arrival says that its path leads to its sender.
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
