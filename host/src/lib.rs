//! What exists once per port: the CM class, port numbers, addresses and the way of each MAD.
//!
//! A [`LocalHost`] owns the ports, in a process that has them alone or in a broker.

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

pub use capture::{Capture, Watch, Watched};
pub use class::{ClassChoice, parse_switch, without_tracer};
pub use devices::Devices;
pub use error::{Error, Result};
pub use kind::ErrorKind;
pub use local::LocalHost;
pub use port::PortReport;
pub use reach::Reach;
pub use settings::{PortWrapper, Settings, StandIn, parse_tos};
pub use software_port::SoftwarePort;
pub use source::FIRST_FREE_TOKEN;
pub use types::{DatagramParams, Input, JoinRequest, Losses, Paths, name_of};
