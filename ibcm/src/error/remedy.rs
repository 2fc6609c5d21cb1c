//! What a program can do about an error, and the `io::ErrorKind` that TCP would give for it.

use std::io;

use ibcm_datapath::{AsyncEvent, WcStatus};

use super::{Detail, Error, ErrorKind};

/// What a program can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Remedy {
    /// Only the wait has ended, and nothing is broken. Call again.
    TryAgain,
    /// The peer, the network or the device has gone, or said no. Pause, and make a new connection.
    ConnectAgain,
    /// Memory, descriptors or queue entries have run out, or the peer's receives. Free some, or
    /// wait. If [`Error::failure`] has a status, the connection has ended too.
    FreeResources,
    /// A bug at this end or the other, such as a bad key or a message that is too long. A new
    /// connection would meet it again.
    FixProgram,
    /// The host lacks a device, a right or a setting. An operator has to act.
    FixHost,
    /// The stack has stopped, and nothing made from it works any more.
    Stop,
}

impl Error {
    /// What a program can do about it.
    pub fn remedy(&self) -> Remedy {
        use ErrorKind::*;
        match self.kind() {
            _ if matches!(self.0.detail, Detail::WaitEnded) => Remedy::TryAgain,
            Transfer => self.transfer_class().0,
            WouldBlock => Remedy::TryAgain,
            Closed | Rejected | TimedOut | HostAbsent | UnknownHost | NoRoute | PortDown
            | NoSubnetManager | SubnetBusy | DeviceRemoved | AddressChanged => Remedy::ConnectAgain,
            OutOfResources => Remedy::FreeResources,
            InvalidInput | WrongState | Protocol => Remedy::FixProgram,
            Stopped => Remedy::Stop,
            _ => Remedy::FixHost,
        }
    }

    pub(super) fn io_kind(&self) -> io::ErrorKind {
        match self.kind() {
            _ if matches!(self.0.detail, Detail::WriteAfterShutdown) => io::ErrorKind::BrokenPipe,
            ErrorKind::Transfer => self.transfer_class().1,
            ErrorKind::Protocol => io::ErrorKind::InvalidData,
            ErrorKind::NoDevice | ErrorKind::NoGid => io::ErrorKind::NotFound,
            ErrorKind::DeviceRemoved => io::ErrorKind::NetworkDown,
            ErrorKind::NotInPartition => io::ErrorKind::NetworkUnreachable,
            // Its errno would read as a call that would block.
            ErrorKind::SubnetBusy => io::ErrorKind::ResourceBusy,
            ErrorKind::Other => io::ErrorKind::Other,
            _ => io::Error::from_raw_os_error(self.errno()).kind(),
        }
    }

    fn transfer_class(&self) -> (Remedy, io::ErrorKind) {
        use Remedy::{ConnectAgain, FixProgram, FreeResources};
        use WcStatus::*;
        use io::ErrorKind as Io;
        match self.0.detail {
            Detail::Status(RetriesExceeded | ResponseTimeout) => (ConnectAgain, Io::TimedOut),
            Detail::Status(RemoteOperation | RemoteAborted) => (ConnectAgain, Io::ConnectionReset),
            Detail::Status(RnrRetriesExceeded) => (FreeResources, Io::OutOfMemory),
            Detail::Status(RemoteAccess) => (FixProgram, Io::PermissionDenied),
            Detail::Status(
                RemoteInvalidRequest | LocalOperation | LocalProtection | WindowBind,
            ) => (FixProgram, Io::InvalidInput),
            Detail::Status(LocalLength | LocalAccess | BadResponse)
            | Detail::Event(AsyncEvent::InvalidRequest | AsyncEvent::AccessViolation) => {
                (FixProgram, Io::InvalidData)
            }
            _ => (ConnectAgain, Io::ConnectionAborted),
        }
    }
}
