//! What surrounds the transport: sockets, the clock and the engine thread.

mod attendance;
mod backend;
mod cable;
mod datagram;
mod device;
mod engine;
mod groups;
mod ibsim;
mod interface;
mod mailbox;
mod management;
mod outlet;
#[cfg(test)]
mod tests;
mod train;

pub use cable::Cable;
pub use device::SoftDevice;
pub use ibsim::IbsimDevice;
