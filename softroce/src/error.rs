//! The errors of a soft device. Opening one fails with an `OpenError`. Later calls fail with an
//! `io::Error`, as those of any datapath back end do.

use std::io;
use std::net::{IpAddr, SocketAddr};

/// Why [`SoftDevice::open`](crate::SoftDevice::open) failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    /// Another socket has the UDP port, on this address or on all of them.
    #[error(
        "UDP port {} of {} is in use: Linux's rxe or another soft device holds it; \
         stop that one, or use another address or port", .0.port(), .0.ip()
    )]
    PortInUse(SocketAddr),
    /// No interface has the address, or it is not ready for use.
    #[error("{0} is not an address of this host; choose one that `ip address` lists as usable")]
    NotLocal(IpAddr),
    /// The address does not name one host.
    #[error(
        "{0} is a multicast, broadcast or wildcard address; choose one of this host's own addresses"
    )]
    NotUnicast(IpAddr),
    /// Several interfaces have this link-local address.
    #[error("several interfaces have the link-local address {0}; name the one to use")]
    AmbiguousInterface(IpAddr),
    /// The process or the system has no descriptor left.
    #[error("no file descriptors are left for a soft device; close some, or raise `ulimit -n`")]
    NoDescriptors,
    /// A setting is out of range.
    #[error("a soft device needs {0}")]
    InvalidConfig(&'static str),
    /// The system refused something else.
    #[error("cannot open a soft device: {0}")]
    System(io::Error),
}

impl From<io::Error> for OpenError {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::EMFILE | libc::ENFILE) => Self::NoDescriptors,
            _ => Self::System(error),
        }
    }
}

/// The error for a request or an attribute that the device refuses.
pub(crate) fn invalid(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message)
}
