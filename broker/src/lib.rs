//! Shares a host's RDMA ports among processes.
//!
//! A [`Server`] owns the ports, and serves them on a Unix socket. A [`BrokerHost`] is the form of
//! [`Host`](ibcm_host::Host) that asks it. Each client runs its own state machines and datapath.

mod client;
mod error;
mod inspect;
mod metrics;
mod private;
pub mod protocol;
mod server;
mod slot;
mod socket;
mod status;
pub mod switchboard;

pub use client::{BrokerHost, Lender, Opened};
pub use error::{Error, Result};
pub use inspect::{about, status};
pub use metrics::Metrics;
#[doc(hidden)]
pub use private::PrivateBroker;
pub use server::{Server, Stopper};
pub use slot::Slot;
pub use socket::socket_path;
pub use status::{About, Held, Presence, Process, Row, ServedPort, Status};
