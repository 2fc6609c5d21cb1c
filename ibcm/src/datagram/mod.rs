//! Datagrams and multicast over a UD queue pair, as with a UDP socket.
//!
//! `socket` binds, `lookup` finds a service's queue pair by SIDR, `groups` joins multicast groups,
//! and `transfer` sends and receives through `queues`. `tokio::Datagram` wraps the same socket.

mod groups;
mod lookup;
mod peer;
pub(crate) mod queues;
mod socket;
mod transfer;

pub(crate) use groups::is_group;
pub use lookup::ToPeer;
pub use peer::Peer;
pub use socket::Datagram;
#[cfg(feature = "tokio")]
pub(crate) use socket::first_with_params;
