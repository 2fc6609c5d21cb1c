//! Shares a host's RDMA ports among processes.
//!
//! A [`Server`] owns the ports, and serves them on a Unix socket. A stack's [`Host`] is a [`Client`]
//! of that, or owns the ports itself. Each client runs its own state machines and datapath.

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
