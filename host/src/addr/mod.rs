//! From an IP address to an RDMA port, a GID and a next hop.
//!
//! On RoCE the kernel's routing table decides, as it does for TCP: [`Routes`] gives the source
//! address and interface, a [`WantedGid`] the entry that matches both, and a [`NeighbourWatch`]
//! waits for the next hop without blocking anything else.
//!
//! On InfiniBand a GID comes from a [`Hosts`] file, from the kernel's [`Ipoib`] neighbours, or from
//! our own ARP and neighbour discovery in [`ipoib`].

mod changes;
mod error;
mod gids;
mod hosts;
mod interface;
pub mod ipoib;
mod kernel_ipoib;
mod neighbours;
mod netlink;
mod nldev;
mod owners;
mod partitions;
mod port_address;
mod roce_path;
mod routes;
mod scope;
mod waiters;

pub use changes::{Change, ChangeWatch};
pub use error::ResolveError;
pub use gids::WantedGid;
pub use hosts::{Hosts, HostsError};
pub use interface::Interface;
pub use kernel_ipoib::Ipoib;
pub use neighbours::NeighbourWatch;
pub use owners::{Lister, Listing, Owner, QueuePairOwners, kernel_port};
pub use partitions::{pkey_for_gid, pkey_index, sa_address, usual_pkey};
pub use port_address::{PortAddress, PortAddressError};
pub use roce_path::flow_label;
pub use routes::{NextHop, Route, Routes};
pub use scope::{is_link_local, scope_of, scoped};
