//! Queries to the kernel about routes, interfaces and neighbours. None of them waits.
//!
//! [`Routes`] holds one rtnetlink socket and caches nothing. `roce`, `resolvers` and `sender` use
//! it to reach a peer by the same route as IP traffic.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};

use ibcm_mad::Mtu;
use ibcm_sys::{Mutex, Private};
use netlink_packet_route::link::{LinkAttribute, LinkExtentMask, LinkFlags, LinkMessage};
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState,
};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteMetric, RouteType, RouteVia,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use netlink_sys::Socket;
use rustix::io::Errno;

use crate::addr::{ResolveError, is_link_local, netlink, scope_of, scoped};

const DEFAULT_HOP_LIMIT: u8 = 64;

/// The neighbour that takes a packet first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NextHop {
    /// The destination itself, or a gateway.
    pub address: IpAddr,
    /// The index of the interface that it is on.
    pub interface: u32,
}

/// The kernel's way to an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// Our address.
    pub source: IpAddr,
    /// Where packets go first, unless the destination is this host.
    pub next_hop: Option<NextHop>,
    /// Whether that is a gateway.
    pub routed: bool,
    /// The TTL.
    pub hop_limit: u8,
    /// The longest IP packet, if the route sets a limit or the kernel has learnt one.
    pub mtu: Option<u32>,
}

impl Route {
    /// The largest RoCE MTU, up to the interface's, whose packets fit the route.
    pub fn limit(&self, of_interface: Mtu) -> Option<Mtu> {
        let Some(bytes) = self.mtu else { return Some(of_interface) };
        Some(Mtu::over_ethernet(bytes as usize)?.min(of_interface))
    }
}

/// The kernel's tables, in the network namespace where this was opened.
pub struct Routes(Mutex<Private<Socket>>);

fn family(ip: IpAddr) -> AddressFamily {
    if ip.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

fn route_request(destination: IpAddr) -> RouteMessage {
    let mut request = RouteMessage::default();
    request.header.address_family = family(destination);
    request.header.destination_prefix_length = if destination.is_ipv4() { 32 } else { 128 };
    request.attributes.push(RouteAttribute::Destination(destination.into()));
    request
}

fn ip_of(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
        RouteAddress::Inet(ip) => Some(ip.into()),
        RouteAddress::Inet6(ip) => Some(ip.into()),
        _ => None,
    }
}

impl Routes {
    /// Opens a routing socket.
    pub fn open() -> io::Result<Self> {
        netlink::open().map(|socket| Self(Mutex::new(socket)))
    }

    fn query(&self, request: RouteNetlinkMessage) -> io::Result<RouteNetlinkMessage> {
        netlink::query(&self.0.lock(), request)
    }

    pub(crate) fn dump(
        &self,
        request: RouteNetlinkMessage,
    ) -> io::Result<Vec<RouteNetlinkMessage>> {
        netlink::dump(&self.0.lock(), request)
    }

    /// The route to `destination`, from `source` or else from the address that the kernel picks.
    /// A wildcard is no source.
    pub fn route(
        &self,
        destination: SocketAddr,
        source: Option<IpAddr>,
    ) -> Result<Route, ResolveError> {
        let scope = scope_of(destination);
        let destination = destination.ip();
        let source = source.filter(|source| !source.is_unspecified());
        if destination.is_unspecified() || destination.is_multicast() {
            return Err(ResolveError::NotUnicast(destination));
        }
        if let Some(from) = source.filter(|source| source.is_ipv4() != destination.is_ipv4()) {
            return Err(ResolveError::MixedFamilies { destination, from });
        }
        if is_link_local(destination) && scope.is_none() {
            return Err(ResolveError::NoScope(destination));
        }

        let mut request = route_request(destination);
        request.header.source_prefix_length =
            source.map_or(0, |_| request.header.destination_prefix_length);
        request.attributes.extend(source.map(|source| RouteAttribute::Source(source.into())));
        request.attributes.extend(scope.map(RouteAttribute::Oif));

        let no_route = ResolveError::NoRoute { destination, from: source };
        let out_of_resources = |error: &io::Error| {
            matches!(Errno::from_io_error(error), None | Some(Errno::NOMEM | Errno::NOBUFS))
        };
        match self.query(RouteNetlinkMessage::GetRoute(request)) {
            Ok(RouteNetlinkMessage::NewRoute(response)) => match response.header.kind {
                RouteType::Unicast | RouteType::Local => {
                    read_route(&response, destination, source).ok_or(no_route)
                }
                RouteType::Broadcast | RouteType::Anycast => {
                    Err(ResolveError::NotUnicast(destination))
                }
                _ => Err(no_route),
            },
            Ok(_) => Err(netlink::unexpected().into()),
            Err(error) if out_of_resources(&error) => Err(error.into()),
            Err(_) => Err(no_route),
        }
    }

    /// The interface that the routing table picks for a link-local address that names none.
    pub fn usual_scope(&self, destination: IpAddr) -> Option<u32> {
        match self.query(RouteNetlinkMessage::GetRoute(route_request(destination))) {
            Ok(RouteNetlinkMessage::NewRoute(response)) => {
                match read_route(&response, destination, Some(destination))?.next_hop {
                    Some(hop) => Some(hop.interface),
                    None => self.interface_with((destination, 0).into()),
                }
            }
            _ => None,
        }
    }

    /// The index of the interface with this name.
    pub fn interface_index(&self, name: &str) -> io::Result<u32> {
        Ok(rustix::net::netdevice::name_to_index(&*self.0.lock(), name)?)
    }

    /// The name of the interface with this index.
    pub fn interface_name(&self, index: u32) -> io::Result<String> {
        Ok(rustix::net::netdevice::index_to_name(&*self.0.lock(), index)?)
    }

    /// The index of the interface that has one of this host's addresses.
    pub fn interface_with(&self, address: SocketAddr) -> Option<u32> {
        scope_of(address).or_else(|| {
            let mut request = route_request(address.ip());
            // The table's own entry names the interface, where the route would name `lo`.
            request.header.flags = RouteFlags::FibMatch;
            let Ok(RouteNetlinkMessage::NewRoute(entry)) =
                self.query(RouteNetlinkMessage::GetRoute(request))
            else {
                return None;
            };
            entry.attributes.iter().find_map(|attribute| match *attribute {
                RouteAttribute::Oif(index) if entry.header.kind == RouteType::Local => Some(index),
                _ => None,
            })
        })
    }

    /// Whether this network namespace has an address. A device's GID table has those of all.
    pub fn has_address(&self, address: SocketAddr) -> bool {
        if !address.is_ipv6() || !is_link_local(address.ip()) {
            return self.interface_with(SocketAddr::new(address.ip(), 0)).is_some();
        }
        // No route leads to a link-local address. Any other failure says nothing about it.
        let bound = UdpSocket::bind(scoped(address.ip(), 0, scope_of(address).unwrap_or(0)));
        !bound.is_err_and(|cause| {
            matches!(Errno::from_io_error(&cause), Some(Errno::ADDRNOTAVAIL | Errno::NODEV))
        })
    }

    /// Whether the interface with this index is up, and has a carrier.
    pub fn carries_traffic(&self, index: u32) -> io::Result<bool> {
        Ok(self.link(index)?.header.flags.contains(LinkFlags::Up | LinkFlags::LowerUp))
    }

    /// Whether some interface has an address whose removal from one has just been announced.
    pub fn still_has(&self, ip: IpAddr) -> bool {
        const LOOPBACK: u32 = 1;
        // The kernel removes the local route after its announcement, but under the same lock. A
        // request for any link waits for that lock, so the route is gone when it returns.
        let _ = self.link(LOOPBACK);
        self.interface_with((ip, 0).into()).is_some()
    }

    pub(crate) fn link(&self, index: u32) -> io::Result<LinkMessage> {
        let mut request = LinkMessage::default();
        request.header.index = index;
        request.attributes.push(LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]));
        match self.query(RouteNetlinkMessage::GetLink(request))? {
            RouteNetlinkMessage::NewLink(response) => Ok(response),
            _ => Err(netlink::unexpected()),
        }
    }

    /// Whether the kernel can send to `hop` now, with no wait for its link address.
    pub fn knows(&self, hop: NextHop) -> io::Result<bool> {
        Ok(self.neighbour(hop)?.is_some() || self.has_no_neighbours(hop.interface)?)
    }

    /// Whether the kernel knows `hop` and is not probing it, so that the entry will last some
    /// seconds.
    pub fn is_confirmed(&self, hop: NextHop) -> io::Result<bool> {
        match self.neighbour(hop)? {
            Some(entry) => Ok(entry.header.state != NeighbourState::Probe),
            None => self.has_no_neighbours(hop.interface),
        }
    }

    /// A tun or WireGuard interface has no link addresses, and the kernel files every IPv4 peer on
    /// it under 0.0.0.0.
    fn has_no_neighbours(&self, interface: u32) -> io::Result<bool> {
        let flags = self.link(interface)?.header.flags;
        Ok(flags.intersects(LinkFlags::Noarp | LinkFlags::Pointopoint))
    }

    /// The kernel's neighbour entry for `hop`, if that is usable.
    pub(crate) fn neighbour(&self, hop: NextHop) -> io::Result<Option<NeighbourMessage>> {
        let mut request = NeighbourMessage::default();
        request.header.family = family(hop.address);
        request.header.ifindex = hop.interface;
        request.attributes.push(NeighbourAttribute::Destination(match hop.address {
            IpAddr::V4(ip) => NeighbourAddress::Inet(ip),
            IpAddr::V6(ip) => NeighbourAddress::Inet6(ip),
        }));
        match self.query(RouteNetlinkMessage::GetNeighbour(request)) {
            Ok(RouteNetlinkMessage::NewNeighbour(response)) => {
                Ok(is_usable(response.header.state).then_some(response))
            }
            Ok(_) => Err(netlink::unexpected()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }
}

pub(crate) fn is_usable(state: NeighbourState) -> bool {
    !matches!(state, NeighbourState::None | NeighbourState::Incomplete | NeighbourState::Failed)
}

fn read_route(
    response: &RouteMessage,
    destination: IpAddr,
    mut source: Option<IpAddr>,
) -> Option<Route> {
    let (mut interface, mut gateway, mut mtu) = (None, None, None);
    let mut hop_limit = DEFAULT_HOP_LIMIT;
    for attribute in &response.attributes {
        match attribute {
            RouteAttribute::PrefSource(address) => source = source.or(ip_of(address)),
            RouteAttribute::Oif(index) => interface = Some(*index),
            RouteAttribute::Gateway(address) => gateway = ip_of(address),
            RouteAttribute::Via(RouteVia::Inet6(ip)) => gateway = Some((*ip).into()),
            RouteAttribute::Metrics(metrics) => {
                for metric in metrics {
                    match *metric {
                        RouteMetric::Hoplimit(limit @ 1..=255) => hop_limit = limit as u8,
                        RouteMetric::Mtu(bytes @ 1..) => mtu = Some(bytes),
                        _ => {}
                    }
                }
            }
            _ => {}
        }
    }
    let next_hop = NextHop { address: gateway.unwrap_or(destination), interface: interface? };
    Some(Route {
        source: source?,
        next_hop: (response.header.kind != RouteType::Local).then_some(next_hop),
        routed: gateway.is_some(),
        hop_limit,
        mtu,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_address_of_this_host_has_an_interface() {
        let routes = Routes::open().unwrap();
        let lo = routes.interface_with("127.0.0.1:0".parse().unwrap()).unwrap();
        assert_eq!(
            (routes.interface_name(lo).unwrap().as_str(), routes.ipoib(lo).unwrap()),
            ("lo", None)
        );
        assert_eq!(routes.interface_with("203.0.113.9:0".parse().unwrap()), None);
    }
}
