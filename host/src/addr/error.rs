//! The errors of address resolution. Each message says what to check or change.

use std::io;
use std::net::IpAddr;

/// Why an address does not lead to a port.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ResolveError {
    /// The kernel has no route.
    #[error("no route to {destination}{}; check `ip route get {destination}`", from_clause(*.from))]
    NoRoute {
        /// The destination address.
        destination: IpAddr,
        /// The source address, if it was not the kernel's to choose.
        from: Option<IpAddr>,
    },
    /// The address is a wildcard, multicast, broadcast or anycast address.
    #[error("{0} is not the address of one host; give a unicast address")]
    NotUnicast(IpAddr),
    /// The two ends are of different families.
    #[error("{destination} cannot be reached from {from}; both must be IPv4 or both IPv6")]
    MixedFamilies {
        /// The destination address.
        destination: IpAddr,
        /// The source address.
        from: IpAddr,
    },
    /// A link-local address came without its interface.
    #[error("{0} is link-local; name its interface, as in [{0}%eth0]")]
    NoScope(IpAddr),
    /// A port has a GID for the address, but no interface of ours has the address.
    #[error("{0} is an address of another network namespace; bind one of this namespace")]
    OtherNamespace(IpAddr),
    /// No RDMA port has the source address.
    #[error(
        "no RDMA port has a GID for {address}{}; `ibcmctl devices` lists the addresses that have one",
        .interface.as_ref().map(|name| format!(" on {name}")).unwrap_or_default()
    )]
    NoGid {
        /// The source address.
        address: IpAddr,
        /// The interface that the route leaves by.
        interface: Option<String>,
    },
    /// The next hop does not answer.
    #[error(
        "{0} does not answer on the link (timed out); check the address, and that the host is up"
    )]
    Absent(IpAddr),
    /// A system call failed.
    #[error("cannot look up the address: {0}")]
    Io(#[from] io::Error),
}

fn from_clause(source: Option<IpAddr>) -> String {
    source.map(|source| format!(" from {source}")).unwrap_or_default()
}
