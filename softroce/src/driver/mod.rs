//! What drives the transport: sockets, the clock and the engine thread.

mod arbiter;
mod backend;
mod batch;
mod bind;
mod cable;
mod datagram_socket;
mod device;
mod engine;
mod event_queue;
mod faults;
mod groups;
mod ibsim;
mod interface;
mod mad_port;
mod objects;
mod port_monitor;
mod qp1;
mod send_port;
mod socket;
#[cfg(test)]
mod tests;

pub use cable::Cable;
pub use device::SoftDevice;
pub use ibsim::IbsimDevice;
