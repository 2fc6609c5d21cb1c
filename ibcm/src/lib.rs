//! RDMA connections on InfiniBand and RoCE, with no rdma_cm in the kernel.
//!
//! ibcm runs the InfiniBand connection manager (CM) in your process, and gives you safe buffers and
//! queues over libibverbs. The examples here run on the soft device, a RoCE device in software that
//! needs no adapter and no root.
//!
//! # A first connection
//!
//! A [`Stack`] is the connection manager. A server makes a [`Listener`] from it, a client connects,
//! and each end gets a [`Connection`].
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
//! The stack resolves the address and the route, makes the queue pair, posts receives and runs the
//! handshake. Dropping a connection disconnects it. [`Options`] has the timeouts, the private data
//! and the queue pair's settings.
//!
//! # Choosing an interface
//!
//! The first rows do the most for you, and the last give you the most control.
//!
//! | You want | Use |
//! |---|---|
//! | Bytes, as over TCP | [`Stack::connect_stream`], [`Listener::accept_stream`] |
//! | Messages, RDMA reads and RDMA writes, by copy | [`Stack::connect`], [`Listener::accept`] |
//! | Datagrams and multicast, as over UDP | [`Datagram`] |
//! | Many operations in flight, in your own buffers | [`Route::prepare`], [`Request::prepare`] |
//! | Queues of your own making, such as shared ones | [`Route::adopt`], [`Request::adopt`] |
//! | rdma_cm's IDs and events, step by step | [`cm`] |
//!
//! A [`Stream`] has a framing of its own, so its peer must be an ibcm stream too. With the other
//! interfaces the peer may be any rdma_cm program.
//!
//! # Errors
//!
//! An [`Error`] prints as one line that names the step, the peer and the cause. [`Error::kind`]
//! tells the causes apart, and [`Error::remedy`] says whether to retry, reconnect or give up.
//!
//! Each function names the kinds of error that are particular to it. Besides those, a call can fail
//! with [`ErrorKind::Stopped`] once its stack has been shut down or in a child of `fork`, with
//! [`ErrorKind::DeviceRemoved`] once its device has gone, and with [`ErrorKind::OutOfResources`],
//! [`ErrorKind::Unsupported`] or [`ErrorKind::Other`] if the system or the device refuses a
//! request.
//!
//! # Coming from librdmacm or libibverbs
//!
//! [Porting from librdmacm](cm#porting-from-librdmacm) lists each `rdma_*` call with its
//! counterpart. You can also search this documentation for a C name, such as `rdma_connect` or
//! `ibv_post_recv`.
//!
//! # The modules
//!
//! - [`cm`] has rdma_cm's IDs, event channels and events.
//! - [`datapath`] has devices, registered memory, queue pairs and completion queues.
//! - `ibcm::tokio`, behind the feature `tokio`, has the async forms of the types above.
//! - [`testing`] has a network of soft devices with faults on demand, for your own tests.
//! - [`mad`] has the CM's and the subnet administrator's messages as typed values.

// A map of the private modules:
//
// - `stack` and `builder` open and stop a stack, and `runtime` is what runs inside it: the CM's
//   state machines under one lock, their timers, and the queue pair transitions.
// - `route` and `dial` are the client's side, and `listener` is the server's. Both lead through
//   `pending` to `connection`, on which `stream` is built. `datagram` is the UD counterpart.
// - `address`, `resolved`, `options` and `error` are the values that the calls take and give.
// - `deadline`, `queue_lock` and `tracker` serve the calls that wait.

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
