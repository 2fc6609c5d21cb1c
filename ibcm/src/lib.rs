//! RDMA connections on InfiniBand and RoCE, with no rdma_cm in the kernel.
//!
//! ```
//! # fn main() -> Result<(), ibcm::Error> {
//! let stack = ibcm::Stack::on("soft")?; // `Stack::open()` for hardware
//! let listener = stack.listen("0.0.0.0:7471")?;
//! let server = std::thread::spawn(move || listener.accept()?.recv());
//!
//! let client = stack.connect((stack.addresses()[0], 7471))?;
//! client.send(b"hello")?;
//! assert_eq!(server.join().unwrap()?, Some(b"hello".to_vec()));
//! # Ok(())
//! # }
//! ```
//!
//! From easy to exact:
//!
//! | You want | Use |
//! |---|---|
//! | Bytes, as over TCP | [`Stack::connect_stream`], [`Listener::accept_stream`] |
//! | Messages, reads and writes, by copy | [`Stack::connect`], [`Listener::accept`] |
//! | Many operations in flight, in your own buffers | [`Route::prepare`], [`Request::prepare`] |
//! | Queues of your own making, such as shared ones | [`Route::adopt`], [`Request::adopt`] |
//! | Datagrams and multicast, as over UDP | [`Datagram`] |
//! | rdma_cm's IDs and events, step by step | [`cm`] |

#![forbid(unsafe_code)]

mod address;
mod builder;
pub mod cm;
mod connection;
mod datagram;
pub mod datapath;
mod deadline;
mod dial;
mod error;
mod listener;
pub mod mad;
mod options;
mod pending;
mod queue_lock;
mod resolved;
mod route;
mod runtime;
mod stack;
mod stream;
pub mod testing;
#[cfg(feature = "tokio")]
pub mod tokio;
mod tracker;

pub use address::{Target, ToAddresses};
pub use builder::Builder;
pub use connection::{Connection, Messages, Queues};
pub use datagram::{Datagram, Peer, ToPeer};
pub use error::{Error, ErrorKind, Remedy, Result};
pub use ibcm_cm_core::id::{Address, ConnParams, IbAddress, Rejection, Service};
pub use ibcm_datapath::{
    Access, Buffer, Completion, Domain, Exposed, Frozen, Loan, Memory, Pool, QueueSizes, Remote,
};
pub use ibcm_host::addr::PortAddress;
pub use ibcm_host::{Devices, Error as PortError, Paths, PortReport, Reach};
pub use ibcm_mad::Mtu;
pub use ibcm_mad::cm::PortSpace;
pub use ibcm_mad::cm::RejectReason;
pub use ibcm_mad::sa::PathRecord;
pub use ibcm_mad::{Gid, Path, Pkey};
pub use ibcm_mcast::Group;
pub use ibcm_softroce::Config as SoftConfig;
pub use listener::{Listener, Request};
pub use options::Options;
pub use pending::Pending;
pub use resolved::Resolved;
pub use route::Route;
pub use stack::{Counters, Stack};
pub use stream::{OwnedReadHalf, OwnedWriteHalf, Stream};
