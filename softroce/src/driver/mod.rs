//! Runs the transport on real sockets, with the clock and a thread.
//!
//! - `device` opens a `SoftDevice`, with the help of `bind` and `interface`.
//! - `backend`, `objects` and `mad_port` are the calls that the device offers.
//! - `engine` reads packets and drives the transport, and `arbiter` picks the thread that does so.
//! - `send_port`, `batch` and `datagram_socket` send packets through the sockets of `socket`.
//! - `qp1` receives MADs, `groups` receives multicast, and `event_queue` hands events out.
//! - `ibsim` and `port_monitor` attach a device to a simulated InfiniBand subnet.
//! - `cable` and `faults` let tests inject faults.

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
