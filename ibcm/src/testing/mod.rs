//! For your own tests: a network of stacks, with faults on demand.
//!
//! It needs no hardware or root, and reads no `IBCM_*` variable. Each node is a soft device on a
//! loopback address of its own, so tests can run in parallel, in threads or in processes.
//!
//! ```
//! # fn main() -> Result<(), ibcm::Error> {
//! use std::time::Duration;
//! use ibcm::testing::Network;
//!
//! let network = Network::new(7); // the seed
//! let (client, server) = (network.add_node()?, network.add_node()?);
//! let options = ibcm::Options::new();
//! let (near, far) = network.connect(&client, &server, &options)?;
//!
//! network.set_loss(0.05);
//! near.send(b"resent if need be")?;
//! assert_eq!(far.recv()?.unwrap(), b"resent if need be");
//! network.set_loss(0.0);
//!
//! server.kill();
//! assert!(near.send(b"anyone there?").is_err());
//!
//! server.restart()?;
//! let (near, far) = network.connect(&client, &server, &options)?;
//! ibcm::testing::force_qp_error(&far);
//! assert!(far.recv().is_err());
//! assert!(near.wait_closed(Duration::from_secs(60)));
//! # Ok(())
//! # }
//! ```
//!
//! Time is real. To meet faults sooner, shorten
//! [`Options::ack_timeout`](crate::Options::ack_timeout) and
//! [`Options::resend_interval`](crate::Options::resend_interval).

mod network;
mod node;

pub use network::{CmMessage, Network};
pub use node::Node;

use crate::Connection;
use crate::datapath::AsyncEvent;
use crate::runtime::flush;

/// Puts the connection's queue pair in the error state, as a fault in the device would.
/// The connection ends with that as its cause, and the peer is told.
#[doc(alias = "IBV_QPS_ERR")]
pub fn force_qp_error<Q>(connection: &Connection<Q>) {
    connection.control.follow_async_event(AsyncEvent::Fatal);
    flush(&connection.control.queue_pair);
}

/// Has the stack act as if the device had reported this asynchronous event for the connection's
/// queue pair. The queue pair itself is left as it is.
pub fn report_incident<Q>(connection: &Connection<Q>, incident: AsyncEvent) {
    connection.control.follow_async_event(incident);
}
