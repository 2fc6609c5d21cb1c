//! Why a broker cannot be started or used, in one line with the remedy.
//!
//! A stack sees these errors as `ibcm_host::Error::Broker`, with an [`ErrorKind`].

use std::io;
use std::path::PathBuf;

use ibcm_host::ErrorKind;

use crate::protocol::VERSION;

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a broker cannot be started or used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// This user may not connect to the broker's socket.
    #[error("no permission to use ibcmd at {socket}; join the group that `ls -l {socket}` shows", socket = .0.display())]
    Denied(PathBuf),
    /// The broker is in another network namespace, so its addresses and routes are not ours.
    #[error(
        "ibcmd at {} serves another network namespace; share that one, or start a broker in this one and name its socket in IBCM_SOCKET",
        .0.display()
    )]
    OtherNamespace(PathBuf),
    /// The broker speaks another version of the protocol.
    #[error(
        "ibcmd speaks version {theirs} of its protocol, and this program version {VERSION}; update the older one"
    )]
    Version {
        /// The broker's version.
        theirs: u16,
    },
    /// The socket's listener is no broker, or has broken the protocol.
    #[error("ibcmd's socket gave an answer that makes no sense; check what listens on it")]
    Garbled,
    /// The broker did not answer in time: it is stopped, overloaded or down.
    #[error("ibcmd does not answer; check it with `systemctl status ibcmd`")]
    Silent,
    /// The broker has disconnected this process, for the given reason.
    #[error("ibcmd has turned this process away: {0}")]
    Dismissed(String),
    /// Another broker is serving the socket.
    #[error("another ibcmd serves {}; stop it, or choose another --socket", .0.display())]
    AlreadyServed(PathBuf),
    /// The socket or the journal beside it cannot be made.
    #[error("cannot use {}: {cause}", .path.display())]
    Path {
        /// The file or folder.
        path: PathBuf,
        /// Why not.
        cause: io::Error,
    },
    /// The ports cannot be opened or claimed.
    #[error(transparent)]
    Host(#[from] ibcm_host::Error),
}

impl From<io::Error> for Error {
    fn from(cause: io::Error) -> Self {
        Self::Host(cause.into())
    }
}

impl From<rustix::io::Errno> for Error {
    fn from(cause: rustix::io::Errno) -> Self {
        io::Error::from(cause).into()
    }
}

impl From<Error> for ibcm_host::Error {
    fn from(error: Error) -> Self {
        let kind = match error {
            Error::Host(error) => return error,
            Error::Denied(_) | Error::OtherNamespace(_) => ErrorKind::PermissionDenied,
            Error::Version { .. } | Error::Garbled => ErrorKind::Protocol,
            Error::Silent => ErrorKind::TimedOut,
            Error::Dismissed(_) | Error::AlreadyServed(_) => ErrorKind::DeviceBusy,
            Error::Path { .. } => ErrorKind::Other,
        };
        Self::Broker { kind, cause: error.to_string() }
    }
}
