//! Datagrams and multicast, as with a UDP socket.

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
