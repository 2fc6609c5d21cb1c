//! Resolves an address to one of our ports and the peer's GID, on InfiniBand.
//!
//! An AF_IB address contains its GID. For an IP address these are tried in order: our own
//! addresses, the hosts file, the kernel's IPoIB neighbours, and our own ARP or neighbour
//! discovery.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use crate::addr::{Hosts, PortAddress, Route, Routes, scoped};
use ibcm_cm_core::id::{Address, IbAddress};
use ibcm_mad::port::GidEntry;
use ibcm_mad::{Gid, Pkey};

use crate::port::Port;
use crate::{Error, Result};

/// One of our ports, with the address and partition in which it appears.
#[derive(Clone)]
pub(crate) struct LocalEnd<'a> {
    pub port: &'a Arc<Port>,
    pub entry: GidEntry,
    pub address: Address,
    pub pkey: Pkey,
}

/// What a resolver knows of the peer.
pub(crate) enum RemoteEnd {
    /// The peer's GID, and the name of the resolver that knew it.
    Known(Gid, &'static str),
    /// The kernel is to find this route's next hop on an IPoIB interface.
    Neighbour(Route),
    /// The peer is in the subnet of one of our addresses, so we ask by ARP or ND. The two addresses
    /// are ours and the peer's.
    OnLink([IpAddr; 2]),
}

pub(crate) struct Resolvers {
    pub hosts: Hosts,
    pub given: Vec<PortAddress>,
}

fn infiniband(ports: &[Arc<Port>]) -> impl Iterator<Item = (&Arc<Port>, GidEntry)> {
    let first_entry = |port: &Arc<Port>| port.tables().gid(0).ok().flatten();
    ports
        .iter()
        .filter(|port| port.is_infiniband)
        .filter_map(move |port| Some((port, first_entry(port)?)))
}

fn owner(ports: &[Arc<Port>], gid: Gid) -> Option<(&Arc<Port>, GidEntry)> {
    ports
        .iter()
        .filter(|port| port.is_infiniband)
        .find_map(|port| Some((port, GidEntry::clone(&*port.entry(gid)?))))
}

impl Resolvers {
    /// The addresses that our ports have without an IPoIB interface: those that were given, and
    /// those that the hosts file has for their GIDs.
    pub fn ours<'a>(&self, ports: &'a [Arc<Port>]) -> Vec<(PortAddress, LocalEnd<'a>)> {
        let mut all = Vec::new();
        for (position, (port, entry)) in infiniband(ports).enumerate() {
            let given = self.given.iter().copied().filter(|_| position == 0);
            for own in given.chain(self.hosts.addresses_of(entry.gid).map(PortAddress::from)) {
                let (address, pkey) =
                    ((own.ip, 0).into(), own.pkey.unwrap_or_else(|| port.usual_pkey()));
                all.push((own, LocalEnd { port, entry: entry.clone(), address, pkey }));
            }
        }
        all
    }

    /// The InfiniBand port that has one of this host's addresses, if one has.
    pub fn owner<'a>(
        &self,
        ports: &'a [Arc<Port>],
        routes: &Routes,
        address: Address,
    ) -> Option<LocalEnd<'a>> {
        match address {
            Address::Ib(ours) => owner(ports, ours.gid).map(|(port, entry)| LocalEnd {
                port,
                entry,
                address,
                pkey: port.pkey_for_gid(ours.pkey),
            }),
            Address::Ip(ours) => {
                let own = self.ours(ports).into_iter().find(|(own, _)| own.ip == ours.ip());
                own.map(|(_, local_end)| local_end).or_else(|| {
                    infiniband(ports).next()?;
                    let ipoib = routes.ipoib(routes.interface_with(ours)?).ok()??;
                    let (port, entry) = owner(ports, ipoib.gid)?;
                    Some(LocalEnd { port, entry, address, pkey: ipoib.pkey })
                })
            }
        }
    }

    /// Both ends, or `None` if the peer is not on InfiniBand.
    pub fn resolve<'a>(
        &self,
        ports: &'a [Arc<Port>],
        routes: &Routes,
        bound: Address,
        peer: Address,
    ) -> Result<Option<(LocalEnd<'a>, RemoteEnd)>> {
        if !ports.iter().any(|port| port.is_infiniband) {
            return Ok(None);
        }
        let named = (!bound.is_wildcard()).then(|| self.owner(ports, routes, bound));
        match (named, peer) {
            (Some(None), _) => Ok(None),
            (named, Address::Ib(peer)) => Ok(by_gid(ports, named.flatten(), peer)),
            (named, Address::Ip(peer)) => self.by_ip(ports, routes, named.flatten(), peer),
        }
    }

    fn by_ip<'a>(
        &self,
        ports: &'a [Arc<Port>],
        routes: &Routes,
        named: Option<LocalEnd<'a>>,
        peer: SocketAddr,
    ) -> Result<Option<(LocalEnd<'a>, RemoteEnd)>> {
        let (ip, mut ours) = (peer.ip(), self.ours(ports));
        ours.retain(|(own, _)| own.ip.is_ipv4() == ip.is_ipv4());
        let on_link = ours.iter().find(|(own, _)| own.contains(ip));
        let route =
            routes.route(peer, named.as_ref().and_then(|local_end| local_end.address.ip())).ok();
        let by_kernel = route.and_then(|route| {
            let ipoib = routes.ipoib(route.next_hop?.interface).ok()??;
            let (port, entry) = owner(ports, ipoib.gid)?;
            let address = scoped(route.source, 0, route.next_hop?.interface).into();
            Some(LocalEnd { port, entry, address, pkey: ipoib.pkey })
        });
        let local_end =
            named.clone().or(on_link.map(|(_, local_end)| local_end.clone())).or(by_kernel.clone());

        let is_ours =
            || Some(RemoteEnd::Known(self.owner(ports, routes, peer.into())?.entry.gid, "local"));
        let in_hosts = || Some(RemoteEnd::Known(self.hosts.gid_of(ip)?, "hosts"));
        let is_neighbour = || route.filter(|_| by_kernel.is_some()).map(RemoteEnd::Neighbour);
        let requester = local_end.as_ref().and_then(|local_end| local_end.address.ip());
        let is_on_link = ours.iter().find(|(own, _)| Some(own.ip) == requester && own.contains(ip));
        let is_on_link = is_on_link.map(|(own, _)| RemoteEnd::OnLink([own.ip, ip]));
        match is_ours().or_else(in_hosts).or_else(is_neighbour).or(is_on_link) {
            Some(remote_end) => {
                let bits = |ip: IpAddr| u128::from_be_bytes(Gid::from(ip).0);
                let distance = |(own, _): &(PortAddress, _)| bits(own.ip) ^ bits(ip);
                let local_end = local_end.or_else(|| {
                    ours.into_iter().min_by_key(distance).map(|(_, local_end)| local_end)
                });
                Ok(Some((local_end.ok_or(Error::NoSourceAddress(ip))?, remote_end)))
            }
            None if local_end.is_some() || ports.iter().all(|port| port.is_infiniband) => {
                Err(Error::Unresolved(ip))
            }
            None => Ok(None),
        }
    }

    /// The addresses that a port has without an IPoIB interface.
    pub fn addresses_of(&self, ports: &[Arc<Port>], port: &Port) -> Vec<IpAddr> {
        let own =
            self.ours(ports).into_iter().filter(|(_, local_end)| local_end.port.id == port.id);
        own.map(|(own, _)| own.ip).collect()
    }
}

/// Resolves an AF_IB peer, from the bound port if there is one. Otherwise it prefers a port that is
/// active, then one that has the peer's GID, its subnet prefix, and its partition.
fn by_gid<'a>(
    ports: &'a [Arc<Port>],
    named: Option<LocalEnd<'a>>,
    peer: IbAddress,
) -> Option<(LocalEnd<'a>, RemoteEnd)> {
    let same_subnet = |entry: &GidEntry| entry.gid.0[..8] == peer.gid.0[..8];
    let rank = |(port, entry): &(&Arc<Port>, GidEntry)| {
        (
            !port.is_active(),
            entry.gid != peer.gid,
            !same_subnet(entry),
            port.pkey_index(port.pkey_for_gid(peer.pkey)).is_err(),
        )
    };
    let (port, entry) = match named {
        Some(local_end) => (local_end.port, local_end.entry),
        None => {
            let best = infiniband(ports).min_by_key(rank);
            best.filter(|(_, entry)| {
                same_subnet(entry) || ports.iter().all(|port| port.is_infiniband)
            })?
        }
    };
    let pkey = port.pkey_for_gid(peer.pkey);
    let address = IbAddress { gid: entry.gid, pkey, ..peer }.into();
    Some((LocalEnd { port, entry, address, pkey }, RemoteEnd::Known(peer.gid, "given")))
}
