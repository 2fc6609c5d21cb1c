//! Addresses and paths on RoCE, where a GID is an IP address and the routing table decides.
//!
//! `LocalHost` calls it to pick a port and GID for a peer, to build the path as Linux's
//! `cma_resolve_iboe_route` does, and to check where a received request came from.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use crate::addr::{
    Interface, ResolveError, Route, Routes, WantedGid, flow_label, is_link_local, scope_of, scoped,
};
use ibcm_cm_core::id::{Address, Arrival, PathQuery, Resolution};
use ibcm_cm_core::{Link, LocalPort, PortId};
use ibcm_mad::cm::RejectReason;
use ibcm_mad::port::{GidEntry, GidKind, MadAddress, PortTables};
use ibcm_mad::{AddressVector, GlobalRoute, Lid, Mtu, Path, Pkey, Qpn, Timeout};

use crate::inbound::Inbound;
use crate::kernel_cache::{CacheEpoch, KernelCache};
use crate::port::Port;
use crate::{Error, Paths, Result};

/// About 268 ms, which Linux assumes of any Ethernet path (`CMA_IBOE_PACKET_LIFETIME`).
const PACKET_LIFETIME: Timeout = Timeout::from_exponent(16);

pub(crate) struct Roce {
    pub routes: Routes,
    on_link: &'static [GidKind],
    /// By our address and the peer's, once the next hop is known.
    pub resolutions: KernelCache<[Address; 2], Arc<Resolution>>,
    owners: KernelCache<SocketAddr, (PortId, GidEntry)>,
    /// By port and GID index.
    interfaces: KernelCache<(PortId, u8), Interface>,
    /// By the peer and our address.
    known_routes: KernelCache<(SocketAddr, IpAddr), Route>,
}

/// Our end of a route.
pub(crate) struct Source<'a> {
    pub port: &'a Arc<Port>,
    pub entry: GidEntry,
}

impl Roce {
    pub fn open(prefer_v1: bool, epoch: &CacheEpoch) -> Result<Self> {
        let on_link = if prefer_v1 {
            &[GidKind::RoceV1, GidKind::RoceV2]
        } else {
            &[GidKind::RoceV2, GidKind::RoceV1]
        };
        Ok(Self {
            routes: Routes::open()?,
            on_link,
            resolutions: KernelCache::new(epoch),
            owners: KernelCache::new(epoch),
            interfaces: KernelCache::new(epoch),
            known_routes: KernelCache::new(epoch),
        })
    }

    /// The port that has one of this host's addresses.
    pub fn owner<'a>(&self, ports: &'a [Arc<Port>], address: SocketAddr) -> Result<Source<'a>> {
        let (ip, scope) = (address.ip(), scope_of(address));
        let find = || self.find(ports, ip, scope, self.on_link);
        let (id, entry) =
            self.owners.get_or_ask(Instant::now(), scoped(ip, 0, scope.unwrap_or(0)), || {
                find().map(|Source { port, entry }| (port.id, entry))
            })?;
        let port = ports.iter().find(|port| port.id == id);
        port.map_or_else(find, |port| Ok(Source { port, entry }))
    }

    /// The route to `peer`, and the port that it leaves by.
    pub fn depart<'a>(
        &self,
        ports: &'a [Arc<Port>],
        bound: SocketAddr,
        peer: SocketAddr,
    ) -> Result<(Source<'a>, Route)> {
        let soft = ports.iter().find_map(|port| port.soft_address());
        let source = Some(bound.ip()).filter(|ip| !ip.is_unspecified()).or(soft);
        let peer =
            scope_of(peer).or(scope_of(bound)).map_or(peer, |scope| scoped(peer.ip(), 0, scope));
        let route = self.routes.route(peer, source)?;
        let interface = route.next_hop.map(|hop| hop.interface).filter(|_| soft.is_none());
        let kinds = if route.routed { &[GidKind::RoceV2] } else { self.on_link };
        Ok((self.find(ports, route.source, interface, kinds)?, route))
    }

    fn find<'a>(
        &self,
        ports: &'a [Arc<Port>],
        address: IpAddr,
        interface: Option<u32>,
        kinds: &'static [GidKind],
    ) -> Result<Source<'a>> {
        let interface = interface.map(|index| self.routes.interface_name(index)).transpose()?;
        let wanted = WantedGid { gid: address.into(), interface, kinds };
        let tables: Vec<&dyn PortTables> = ports.iter().map(|port| port.tables()).collect();
        let mut found = wanted.find(&tables)?;
        if found.is_none() {
            ports.iter().for_each(|port| port.cache.refresh());
            found = wanted.find(&tables)?;
        }
        match found {
            Some((position, entry)) => Ok(Source { port: &ports[position], entry }),
            None => Err(ResolveError::NoGid { address, interface: wanted.interface }.into()),
        }
    }

    pub fn path(&self, port: &Port, query: &PathQuery) -> Result<Link> {
        let ends = &query.resolution;
        let (now, theirs) = (Instant::now(), ends.destination.to_ip());
        let (mut mtu, service_level) =
            self.link_settings(now, port, &ends.source, query.type_of_service)?;
        if let Ok(route) = self.route(now, &ends.source, theirs).1 {
            mtu = route
                .limit(mtu)
                .ok_or_else(|| Error::MtuTooSmall(format!("the route to {theirs}")))?;
        }
        let over_udp = ends.source.kind == GidKind::RoceV2;
        let path = Path {
            source: ends.source.gid,
            destination: ends.destination,
            source_lid: Lid(0),
            destination_lid: Lid(0),
            pkey: Pkey::DEFAULT,
            flow_label: if over_udp {
                flow_label(query.source_port, query.service_id.port())
            } else {
                0
            },
            hop_limit: ends.hop_limit,
            traffic_class: query.type_of_service,
            service_level,
            mtu,
            rate: 0,
            packet_lifetime: PACKET_LIFETIME,
        };
        Ok(link(ends.port, path, ends.source.index))
    }

    /// The scope ID for the two addresses, and the route from one of our GIDs to the peer.
    fn route(
        &self,
        now: Instant,
        entry: &GidEntry,
        theirs: IpAddr,
    ) -> (u32, Result<Route, ResolveError>) {
        let ours = entry.gid.to_ip();
        let scope = match &entry.interface {
            Some(name) if is_link_local(ours) || is_link_local(theirs) => {
                self.routes.interface_index(name).unwrap_or(0)
            }
            _ => 0,
        };
        let peer = scoped(theirs, 0, scope);
        (
            scope,
            self.known_routes.get_or_ask(now, (peer, ours), || self.routes.route(peer, Some(ours))),
        )
    }

    /// The MTU and service level of the interface that has a GID.
    pub fn link_settings(
        &self,
        now: Instant,
        port: &Port,
        entry: &GidEntry,
        type_of_service: u8,
    ) -> Result<(Mtu, u8)> {
        let ask = |name| {
            self.interfaces.get_or_ask(now, (port.id, entry.index), || self.routes.interface(name))
        };
        let interface = entry.interface.as_deref().map(ask).transpose()?;
        // A soft device may have been given a smaller MTU than its interface's.
        let mtu = match interface.filter(|_| port.soft_address().is_none()) {
            Some(interface) => interface.mtu,
            None => Some(port.cache.current_status()?.mtu).filter(|mtu| mtu.bytes().is_some()),
        };
        let too_small =
            || Error::MtuTooSmall(entry.interface.as_ref().unwrap_or(&port.name).clone());
        Ok((
            mtu.ok_or_else(too_small)?,
            interface.unwrap_or_default().service_level(type_of_service),
        ))
    }

    /// Checks that a request says truly where it came from and went to, and finds the way back.
    pub fn arrival(
        &self,
        port: &Port,
        local: LocalPort,
        from: &MadAddress,
        request: Inbound<'_>,
    ) -> Result<Arrival, RejectReason> {
        let packet = from.vector.global.ok_or(RejectReason::InvalidGid)?;
        let (now, path) = (Instant::now(), request.path);
        let is_source = |entry: &Arc<GidEntry>| entry.gid == path.source;
        // The GIDs in the request must be those of the packet, or anyone could aim our queue pair
        // at a third host.
        let entry = port
            .look_up(|cache| cache.entry_at(packet.gid_index).ok()?.filter(is_source))
            .filter(|_| packet.gid == path.destination)
            .filter(|_| path.pkey.same_partition(Pkey::DEFAULT))
            .ok_or_else(|| match port.cache.entry_at(packet.gid_index) {
                Ok(_) => RejectReason::InvalidGid,
                Err(_) => RejectReason::NoResources,
            })?;
        let (ours, theirs) = (path.source.to_ip(), path.destination.to_ip());
        let (scope, route) = self.route(now, &entry, theirs);
        let route = route
            .ok()
            .filter(|route| !route.routed || entry.kind == GidKind::RoceV2)
            .ok_or(RejectReason::InvalidGid)?;

        let header = request.ip_header()?;
        if header.is_some_and(|header| (header.source.ip(), header.destination) != (theirs, ours)) {
            return Err(RejectReason::Consumer);
        }
        let (largest_mtu, _) =
            self.link_settings(now, port, &entry, 0).map_err(|_| RejectReason::NoResources)?;
        let largest_mtu = route.limit(largest_mtu).ok_or(RejectReason::InvalidMtu)?;
        let path = Path {
            source_lid: Lid(0),
            destination_lid: Lid(0),
            hop_limit: route.hop_limit,
            ..path
        };
        Ok(Arrival {
            link: link(local, path, entry.index),
            alternate: None,
            ip: header.map(|header| {
                [
                    scoped(ours, request.service_id.port(), scope),
                    scoped(theirs, header.source.port(), scope),
                ]
            }),
            largest_mtu,
        })
    }
}

/// The link along paths of the user's, from an entry of ours.
pub(crate) fn link_along(port: LocalPort, paths: &Paths, gid_index: u8) -> Link {
    let mads = link(port, paths.cm.unwrap_or(paths.forward), gid_index).mads;
    Link { reverse: paths.reverse, mads, ..link(port, paths.forward, gid_index) }
}

/// MADs take the path of the data, so that they share its priority.
fn link(port: LocalPort, path: Path, gid_index: u8) -> Link {
    let global = GlobalRoute {
        gid: path.destination,
        gid_index,
        hop_limit: path.hop_limit,
        traffic_class: path.traffic_class,
        flow_label: path.flow_label,
    };
    let data = AddressVector {
        service_level: path.service_level,
        rate: path.rate,
        global: Some(global),
        ..AddressVector::default()
    };
    let mads = MadAddress { vector: data, qpn: Qpn::GENERAL_SERVICES, pkey_index: 0 };
    Link { port, path, reverse: None, data, pkey_index: 0, mads }
}
