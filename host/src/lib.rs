//! What exists once per port: the CM class, port numbers, addresses and the way of each MAD.
//!
//! The runtime sees all of it through the [`Host`] trait. [`LocalHost`] is the form that lives in
//! the process and owns the ports itself.

#![forbid(unsafe_code)]

pub mod addr;
mod asking;
mod capture;
mod devices;
mod error;
mod infiniband;
mod ipoib;
mod kind;
mod local;
mod memo;
mod outbox;
mod port;
mod port_space;
mod ports;
mod report;
mod resolvers;
mod roce;
mod seam;
mod settings;
mod subnet;
mod verdict;

pub use capture::Capture;
pub use devices::Devices;
pub use error::{Error, Result};
pub use kind::ErrorKind;
pub use local::LocalHost;
pub use port::PortReport;
pub use seam::{DatagramTerms, Host, Input, Joining, Losses, News, Paths};
pub use settings::{PortWrapper, Settings};
