//! Owns a machine's RDMA ports: their CM class, port numbers, addresses and MAD traffic.
//!
//! A [`LocalHost`] does for the CM's state machines what the kernel does for rdma_cm: it binds,
//! resolves addresses and paths, joins groups, and sends and receives MADs. Its owner is either a
//! stack that has the ports to itself or the broker.
//!
//! - `local`: [`LocalHost`] and all its methods. Start here.
//! - `ports`, `port`, `port_cache`, `software_port`: finding ports, and their tables.
//! - `class`, `reach`, `traced_port`: taking the CM class, or running beside ib_cm.
//! - `port_space`: which port numbers are bound.
//! - `roce`, `sender`, `kernel_cache`: paths and sending on RoCE.
//! - `infiniband`, `resolvers`, `subnet`, `ipoib`: GIDs, paths and groups on InfiniBand.
//! - [`addr`]: netlink queries, the hosts file, and the ARP and neighbour discovery protocols.
//! - `settings`, `variables`: what a host is opened with, and the `IBCM_*` variables for it.
//! - `capture`: writing MADs to pcap files.
//! - `error`, `classify`, `kind`: errors and their kinds.

#![forbid(unsafe_code)]

pub mod addr;
mod capture;
mod class;
mod classify;
mod devices;
mod error;
mod inbound;
mod infiniband;
mod ipoib;
mod kernel_cache;
mod kind;
mod local;
mod outcome;
mod port;
mod port_cache;
mod port_space;
mod ports;
mod reach;
mod resolvers;
mod roce;
mod sender;
mod settings;
mod software_port;
mod source;
mod subnet;
mod traced_port;
mod types;
mod variables;

pub use capture::{Capture, Watch, Watched};
pub use class::{ClassChoice, without_tracer};
pub use devices::Devices;
pub use error::{Error, Result};
pub use kind::ErrorKind;
pub use local::LocalHost;
pub use port::PortReport;
pub use port_space::EphemeralRange;
pub use reach::Reach;
pub use settings::{PortWrapper, Settings, StandIn, parse_tos};
pub use software_port::SoftwarePort;
pub use source::FIRST_FREE_TOKEN;
pub use types::{DatagramParams, Input, JoinRequest, Losses, Paths, name_of};
pub use variables::{Variables, variable};
