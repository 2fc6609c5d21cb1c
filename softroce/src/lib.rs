//! An RDMA device in software: RoCE v2 connections, datagrams and MADs over ordinary UDP sockets.
//!
//! It needs no privilege and no kernel module, and it talks to Linux's rxe.
//!
//! ```
//! use ibcm_softroce::{Config, SoftDevice};
//!
//! let device = SoftDevice::open(Config::loopback())?;
//! assert!(device.address().is_loopback());
//! # Ok::<(), ibcm_softroce::OpenError>(())
//! ```
//!
//! The crate has two layers. `transport` is the RC and UD protocol, with no sockets and no clock.
//! `driver` gives it sockets, a clock and a thread, and presents it as a [`SoftDevice`]. The other
//! modules serve both:
//!
//! - `packet` parses and writes the transport headers, and [`icrc`] computes the checksum.
//! - `config`, `counters` and `error` hold the device's settings, statistics and errors.
//!
//! Comments that name a function or file of rxe refer to `drivers/infiniband/sw/rxe` in Linux.

mod config;
mod counters;
mod driver;
mod error;
pub mod icrc;
mod packet;
#[cfg(any(test, feature = "fuzzing"))]
mod round_trip;
#[cfg(test)]
mod tests;
mod transport;

pub use config::{Config, ROCE_UDP_PORT};
pub use counters::Counters;
pub use driver::{Cable, IbsimDevice, SoftDevice};
pub use error::OpenError;
pub use ibcm_mad::port::IbsimError;
#[cfg(any(test, feature = "fuzzing"))]
pub use round_trip::check_round_trip;
pub use transport::{CqEvent, QpEvent, Watcher, WindowType};
