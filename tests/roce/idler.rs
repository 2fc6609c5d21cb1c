//! Clients whose connections are idle, for tests of how a connection ends.
//!
//! The kernel may free a dead process's memory regions before its queue pair. A busy rping on the
//! other side then gets a failed completion and quits, without waiting for the DREQ.

use std::fmt::Display;
use std::net::SocketAddr;

use crate::harness::compile;

/// The line of a librdmacm client that prints "connected", and then the next event.
pub fn staying(server: SocketAddr) -> String {
    format!("{} {} {} stay", program(), server.ip(), server.port())
}

/// The line of a librdmacm client that prints "connected", and returns with nothing closed.
pub fn leaving(ip: impl Display, port: impl Display) -> String {
    format!("{} {ip} {port} leave", program())
}

/// The arguments with which `ibcmctl` pings once, and then stays.
pub fn after_one_ping(server: SocketAddr) -> String {
    format!("ping {server} --interval 3600")
}

fn program() -> String {
    compile("idler", "-lrdmacm -libverbs")
}
