//! The broker, `ibcmd`, which shares a host's RDMA ports among processes, and its client.
//!
//! Only one agent on a port can receive the MADs of a CM class version. A [`Server`] is that agent,
//! and passes MADs to and from its clients over a Unix socket. Each client runs its own CM state
//! machines and datapath, so no data goes through the broker.
//!
//! - `host`: a stack's [`Host`], which is either a [`Client`] or the owner of its ports.
//! - `client`, `server`: the two ends of the socket.
//! - [`router`]: decides which client gets a MAD, with no I/O.
//! - [`protocol`], `socket`: the messages, and the calls that carry them.
//! - `slot`, `leases`: how clients share the comm IDs and the ephemeral port numbers.
//! - `inspect`, `status`, `metrics`: what operators can see.
//! - `private`, `shared_devices`: a broker inside a test's process.

mod client;
mod error;
mod host;
mod inspect;
mod leases;
mod metrics;
mod private;
pub mod protocol;
pub mod router;
mod server;
mod shared_devices;
mod slot;
mod socket;
mod status;

pub use client::Client;
pub use error::{Error, Result};
pub use host::Host;
pub use inspect::{ClientView, about, client_view, has_own_version, status};
pub use metrics::Metrics;
#[doc(hidden)]
pub use private::PrivateBroker;
pub use server::{Server, Stopper};
pub use shared_devices::SharedDevices;
pub use slot::Slot;
pub use socket::socket_path;
pub use status::{About, Held, Presence, Process, Row, ServedPort, Status};
