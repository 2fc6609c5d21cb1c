//! Helpers for IPv6 link-local addresses, which are valid on one interface only and so carry that
//! interface's index as their scope ID.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

/// Whether an address needs an interface to go with it.
pub fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// A socket address that names `interface` if, and only if, it needs one.
pub fn scoped(ip: IpAddr, port: u16, interface: u32) -> SocketAddr {
    match ip {
        IpAddr::V6(v6) if is_link_local(ip) => SocketAddrV6::new(v6, port, 0, interface).into(),
        _ => SocketAddr::new(ip, port),
    }
}

/// The index of the interface that an address names.
pub fn scope_of(address: SocketAddr) -> Option<u32> {
    match address {
        SocketAddr::V6(address) if address.scope_id() != 0 => Some(address.scope_id()),
        _ => None,
    }
}
