//! What exists once per port: the CM class, port numbers, addresses and the way of each MAD.
//!
//! The runtime sees all of it through the [`Host`] trait. [`LocalHost`] is the form that lives in
//! the process and owns the ports itself.

#![forbid(unsafe_code)]

mod devices;
mod error;
mod local;
mod outbox;
mod port;
mod port_space;
mod roce;
mod seam;
mod wakeup;

pub use devices::Devices;
pub use error::{Error, Result};
pub use local::{LocalHost, PortWrapper, Settings};
pub use port::PortReport;
pub use seam::{Host, Input};
pub use wakeup::Wakeup;
