//! Address and route resolution: the host's part of `rdma_resolve_addr` and `rdma_resolve_route`.
//!
//! `resolve` finds our port and the two GIDs, by `resolvers` on InfiniBand and by `roce` otherwise.
//! `path` asks the subnet administrator on InfiniBand, and computes the path on RoCE.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use crate::addr::{ResolveError, Route, scope_of, scoped};
use ibcm_cm_core::Link;
use ibcm_cm_core::id::{Address, FoundPaths, IbAddress, IdKey, PathQuery, Resolution};
use ibcm_mad::port::UmadError;
use ibcm_mad::sa::PathRecord;
use ibcm_mad::{Gid, Pkey};

use super::host::{LONGEST_QUERY, LocalHost, Unconfirmed};
use crate::port::{Kind, Port};
use crate::resolvers::{LocalEnd, RemoteEnd};
use crate::subnet::Requester;
use crate::{Error, Paths, Result, infiniband, roce};

/// `invalidate_path` keeps cached paths that are younger than this, as they are unlikely to be
/// stale.
const FRESH_PATH: Duration = Duration::from_secs(2);

/// On RoCE a GID is an IP address.
pub(super) fn as_ip(address: Address) -> SocketAddr {
    match address {
        Address::Ip(address) => address,
        Address::Ib(address) => SocketAddr::new(address.gid.to_ip(), 0),
    }
}

impl LocalHost {
    pub(super) fn owner(&self, address: Address) -> Result<Arc<Port>> {
        if let Some(local_end) = self.resolvers.owner(&self.ports(), &self.roce.routes, address) {
            return Ok(local_end.port.clone());
        }
        match (self.roce.owner(&self.ports(), as_ip(address)), address) {
            (Ok(source), _) => Ok(source.port.clone()),
            (Err(_), Address::Ib(ours)) => Err(Error::NotOurGid(ours.gid)),
            (Err(error), _) => Err(self.explain(error)),
        }
    }

    /// Finds the port and GIDs for reaching `peer` from `bound`, which may be a wildcard, in the
    /// partition of those addresses unless `pkey` names one. A pending answer comes as an
    /// [`Input`](crate::Input) within `timeout`.
    pub fn resolve(
        &self,
        id: IdKey,
        bound: Address,
        peer: Address,
        pkey: Option<Pkey>,
        timeout: Duration,
    ) -> Result<Poll<Arc<Resolution>>> {
        if bound.ip().is_some() != peer.ip().is_some() {
            return Err(Error::MixedFamilies);
        }
        let (ends, asked) = ([bound, peer].map(|end| end.with_port(0)), Instant::now());
        if let Some(resolution) = self.roce.resolutions.get(asked, &ends) {
            return Ok(Poll::Ready(resolution));
        }
        let (resolution, route) =
            match self.resolvers.resolve(&self.ports(), &self.roce.routes, bound, peer)? {
                Some((local_end, RemoteEnd::OnLink(ends))) => {
                    return Ok(self.ask_on_link(id, local_end, ends, pkey, timeout)?.map(Arc::new));
                }
                Some((local_end, remote_end)) => self.on_infiniband(local_end, remote_end, pkey)?,
                None => self.on_ethernet(bound, peer)?,
            };
        let Some(route) = route else { return Ok(Poll::Ready(resolution.into())) };
        let waiter = Unconfirmed { id, resolution, next_hop: route.next_hop };
        let known = self.neighbours.lock().watch(&self.roce.routes, &route, timeout, waiter)?;
        match known {
            Some(known) => {
                let resolution = Arc::new(self.confirm(known, true)?);
                if !self.port(resolution.port.id)?.is_infiniband {
                    self.roce.resolutions.insert(asked, ends, resolution.clone());
                }
                Ok(Poll::Ready(resolution))
            }
            None => {
                // The background thread has a new deadline to keep.
                self.poller.wake();
                Ok(Poll::Pending)
            }
        }
    }

    fn on_infiniband(
        &self,
        local_end: LocalEnd<'_>,
        remote_end: RemoteEnd,
        pkey: Option<Pkey>,
    ) -> Result<(Resolution, Option<Route>)> {
        let port = self.claim(local_end.port)?.local;
        local_end.port.active_status()?;
        let pkey = pkey.unwrap_or(local_end.pkey).as_full();
        local_end.port.pkey_index(pkey)?;
        let (destination, resolver, route) = match remote_end {
            RemoteEnd::Known(gid, resolver) => (gid, resolver, None),
            RemoteEnd::Neighbour(route) => (Gid::default(), "ipoib", Some(route)),
            RemoteEnd::OnLink([own, _]) => {
                (Gid::default(), if own.is_ipv4() { "arp" } else { "nd" }, None)
            }
        };
        let (local, source) = (local_end.address, local_end.entry);
        Ok((Resolution { port, local, source, destination, pkey, hop_limit: 0, resolver }, route))
    }

    fn ask_on_link(
        &self,
        id: IdKey,
        local_end: LocalEnd<'_>,
        ends: [IpAddr; 2],
        pkey: Option<Pkey>,
        timeout: Duration,
    ) -> Result<Poll<Resolution>> {
        let (port, partition) = (local_end.port, local_end.pkey.as_full());
        let (found, _) = self.on_infiniband(local_end, RemoteEnd::OnLink(ends), pkey)?;
        let answer = self.claim(port)?.subnet.as_ref().and_then(|subnet| {
            subnet.with(|state, now| {
                let interface =
                    state.interfaces.iter_mut().find(|interface| interface.pkey == partition)?;
                Some(interface.resolve(now, id, found, ends, now + timeout.min(LONGEST_QUERY)))
            })
        });
        self.poller.wake();
        answer.ok_or(Error::Unresolved(ends[1]))
    }

    fn on_ethernet(&self, bound: Address, peer: Address) -> Result<(Resolution, Option<Route>)> {
        let ports = self.ports();
        let (source, route) = self
            .roce
            .depart(&ports, as_ip(bound), as_ip(peer))
            .map_err(|error| self.explain(error))?;
        let port = self.claim(source.port)?.local;
        source.port.active_status()?;
        let scope = route.next_hop.map(|hop| hop.interface).or(scope_of(as_ip(peer)));
        let local = match peer {
            Address::Ip(_) => scoped(route.source, 0, scope.unwrap_or(0)).into(),
            Address::Ib(_) => IbAddress::new(source.entry.gid, 0).into(),
        };
        let resolution = Resolution {
            port,
            local,
            source: source.entry,
            destination: as_ip(peer).ip().into(),
            pkey: Pkey::DEFAULT,
            hop_limit: route.hop_limit,
            resolver: "route",
        };
        Ok((resolution, Some(route)))
    }

    /// Completes a resolution once its next hop has answered or failed. On IPoIB, the peer's GID is
    /// read from the next hop's link address.
    pub(super) fn confirm(&self, waiter: Unconfirmed, answered: bool) -> Result<Resolution> {
        let Unconfirmed { mut resolution, next_hop, .. } = waiter;
        let Some(hop) = next_hop else { return Ok(resolution) };
        let absent = || Error::from(ResolveError::Absent(hop.address));
        answered.then_some(()).ok_or_else(absent)?;
        if self.port(resolution.port.id)?.is_infiniband {
            resolution.destination = self.roce.routes.ipoib_neighbour(hop)?.ok_or_else(absent)?;
        }
        Ok(resolution)
    }

    /// Improves a "no route" or "no GID" error. A link that is down has neither, and an iWARP
    /// device has no GIDs for us. If every port has such a fault, the first fault is returned.
    fn explain(&self, error: Error) -> Error {
        let fault = |port: &Arc<Port>| match &port.kind {
            Kind::Hardware(hardware) if hardware.is_iwarp().unwrap_or(false) => {
                Some(Error::Claim { port: port.name.clone(), cause: UmadError::Iwarp })
            }
            _ => port.active_status().err(),
        };
        let unplaced = matches!(
            error,
            Error::Resolve(ResolveError::NoRoute { .. } | ResolveError::NoGid { .. })
        );
        let faults: Option<Vec<Error>> =
            unplaced.then(|| self.ports().iter().map(fault).collect()).flatten();
        faults.and_then(|faults| faults.into_iter().next()).unwrap_or(error)
    }

    /// Finds paths. A pending answer comes as an [`Input`](crate::Input) within `timeout`.
    pub fn path(
        &self,
        id: IdKey,
        query: &PathQuery,
        timeout: Duration,
    ) -> Result<Poll<FoundPaths>> {
        let port = &*self.port(query.resolution.port.id)?;
        let Some(subnet) = &self.claim(port)?.subnet else {
            let link = self.roce.path(port, query)?;
            return Ok(Poll::Ready(FoundPaths { link, records: [link.path.into()].into() }));
        };
        port.update_subnet(subnet);
        let (query, timeout) = (infiniband::sa_query(query), timeout.min(LONGEST_QUERY));
        match subnet
            .with(|state, now| state.client.paths(now, &query, now + timeout, Requester::Path(id)))
        {
            Poll::Ready(records) => self.along_first(records?).map(Poll::Ready),
            Poll::Pending => {
                self.poller.wake();
                Ok(Poll::Pending)
            }
        }
    }

    /// Builds the link along the first record. The SA client always gives at least one.
    pub(super) fn along_first(&self, records: Arc<[PathRecord]>) -> Result<FoundPaths> {
        Ok(FoundPaths { link: self.link(&records[0].path.into())?, records })
    }

    /// Drops what is cached about a link on which nothing answers.
    pub fn invalidate_path(&self, link: &Link) {
        for (_, subnet) in self.ports().subnets().filter(|(port, _)| port.id == link.port.id) {
            subnet.with(|state, now| {
                state.client.invalidate_paths(link.path.destination, now - FRESH_PATH);
                state.interfaces.iter_mut().for_each(|own| own.forget(link.path.destination));
            });
        }
    }

    /// The link along paths that were found elsewhere.
    pub fn link(&self, paths: &Paths) -> Result<Link> {
        let source = paths.forward.source;
        let port = &*self.owner(IbAddress::new(source, 0).into())?;
        let local = self.claim(port)?.local;
        if port.is_infiniband {
            return infiniband::link(port, local, paths);
        }
        let entry = self.roce.owner(&self.ports(), SocketAddr::new(source.to_ip(), 0))?.entry;
        Ok(roce::link_along(local, paths, entry.index))
    }
}
