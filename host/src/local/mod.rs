//! The host that lives in the process, and owns its ports alone.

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
