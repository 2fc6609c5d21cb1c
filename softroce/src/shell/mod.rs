//! What surrounds the transport: sockets, the clock and the engine thread.

mod backend;
mod datagram;
mod device;
mod engine;
mod interface;
mod mailbox;
mod management;
mod outlet;

pub use device::SoftDevice;
