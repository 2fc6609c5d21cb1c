//! [`LocalHost`], which owns the ports for a stack or for the broker.
//!
//! `host` defines the type, and each other module adds one group of methods:
//!
//! - `claiming`, `changes`: taking a port, and following devices that come and go.
//! - `binding`, `resolving`, `datagrams`: binds, addresses and paths, and multicast.
//! - `sending`, `receiving`: MADs and timers.
//! - `alternates`, `beside_kernel`: checks on alternate paths, and sharing a port with ib_cm.
//! - `reports`: queries about ports and addresses.

mod alternates;
mod beside_kernel;
mod binding;
mod changes;
mod claiming;
mod datagrams;
mod host;
mod receiving;
mod reports;
mod resolving;
mod sending;

pub use host::LocalHost;
