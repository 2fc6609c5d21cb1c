//! Maps each [`Error`], and the errors of the lower crates inside it, to an [`ErrorKind`].
//!
//! The kind is what programs match on, and what crosses the broker's socket with the message.

use std::io;

use crate::addr::ResolveError;
use ibcm_datapath as datapath;
use ibcm_mad::port::UmadError;
use ibcm_mcast::GroupError;
use ibcm_sa_client::SaError;
use ibcm_softroce::OpenError;
use rustix::io::Errno;

use crate::{Error, ErrorKind};

impl Error {
    /// The error's kind, and its message with any remedy that the kind suggests.
    pub fn classify(&self) -> (ErrorKind, String) {
        // A device reports `ESTALE` when it is used in a child of `fork`.
        if let Self::Datapath(datapath::Error::Device { cause, .. }) = self
            && cause.kind() == io::ErrorKind::StaleNetworkFileHandle
        {
            return (ErrorKind::Stopped, self.to_string());
        }
        match self.system_cause().map(Errno::from_io_error) {
            Some(Some(Errno::MFILE | Errno::NFILE)) => {
                (ErrorKind::OutOfResources, format!("{self}; close some, or raise `ulimit -n`"))
            }
            Some(Some(Errno::NOMEM | Errno::NOBUFS | Errno::NOSPC | Errno::AGAIN)) => {
                (ErrorKind::OutOfResources, self.to_string())
            }
            Some(Some(Errno::OPNOTSUPP)) => (ErrorKind::Unsupported, self.to_string()),
            Some(_) => (ErrorKind::Other, self.to_string()),
            None => (self.kind(), self.to_string()),
        }
    }

    fn system_cause(&self) -> Option<&io::Error> {
        match self {
            Self::Io(cause)
            | Self::Datapath(datapath::Error::Device { cause, .. })
            | Self::Resolve(ResolveError::Io(cause))
            | Self::Soft(OpenError::System(cause))
            | Self::Claim { cause: UmadError::Io(cause), .. } => Some(cause),
            _ => None,
        }
    }

    fn kind(&self) -> ErrorKind {
        use Error as E;
        match self {
            E::Broker { kind, .. } => *kind,
            E::Datapath(error) => datapath_kind(error),
            E::DeviceRemoved => ErrorKind::DeviceRemoved,
            E::AddressRemoved(_) | E::Failover(_) => ErrorKind::AddressChanged,
            E::Inherited => ErrorKind::Stopped,
            E::Claim { cause: UmadError::Permission(_), .. } => ErrorKind::PermissionDenied,
            E::Claim { cause: UmadError::KernelCm | UmadError::Taken(_), .. }
            | E::Soft(OpenError::PortInUse(_)) => ErrorKind::DeviceBusy,
            E::NoDevice
            | E::UnknownDevice(_)
            | E::Claim { .. }
            | E::Soft(OpenError::NotLocal(_)) => ErrorKind::NoDevice,
            E::Ibsim(_) => ErrorKind::NoDevice,
            E::NoSubnetManager(_) | E::Subnet(SaError::NoSm | SaError::TimedOut) => {
                ErrorKind::NoSubnetManager
            }
            E::Subnet(SaError::NoResources) => ErrorKind::SubnetBusy,
            E::Subnet(SaError::UnknownGid(_)) | E::Unresolved(_) => ErrorKind::UnknownHost,
            E::NotInPartition { .. } | E::PkeyMoved(_) => ErrorKind::NotInPartition,
            E::Subnet(SaError::NoPath { .. }) => ErrorKind::NoRoute,
            E::Group(GroupError::Subnet(cause)) => E::Subnet(cause.clone()).kind(),
            E::NotInfiniBand(_) => ErrorKind::Unsupported,
            E::Subnet(_) => ErrorKind::Other,
            E::NotOurGid(_) | E::NoSourceAddress(_) => ErrorKind::NoGid,
            E::PortDown { .. } => ErrorKind::PortDown,
            E::AddressInUse(_) => ErrorKind::AddressInUse,
            E::NoFreePort | E::Soft(OpenError::NoDescriptors) => ErrorKind::OutOfResources,
            E::MtuTooSmall(_)
            | E::Resolve(ResolveError::NoRoute { .. } | ResolveError::MixedFamilies { .. }) => {
                ErrorKind::NoRoute
            }
            E::Resolve(ResolveError::NoGid { .. }) => ErrorKind::NoGid,
            E::Resolve(ResolveError::OtherNamespace(_)) => ErrorKind::AddressNotAvailable,
            E::Resolve(ResolveError::Absent(_)) => ErrorKind::HostAbsent,
            _ => ErrorKind::InvalidInput,
        }
    }
}

fn datapath_kind(error: &datapath::Error) -> ErrorKind {
    use datapath::Error as E;
    match error {
        E::NoLibrary { .. }
        | E::NoDevice { .. }
        | E::NoDeviceNode { .. }
        | E::NoProvider { .. } => ErrorKind::NoDevice,
        E::NoPermission { .. } => ErrorKind::PermissionDenied,
        E::MemoryLockLimit { .. }
        | E::OutOfDescriptors { .. }
        | E::NoHugePages { .. }
        | E::NoLoanLeft { .. }
        | E::PoolEmpty { .. }
        | E::QueueFull { .. }
        | E::CompletionQueueTooSmall { .. } => ErrorKind::OutOfResources,
        E::Unsupported(_) => ErrorKind::Unsupported,
        E::Failed(datapath::WcStatus::Flushed) => ErrorKind::Closed,
        E::Failed(_) => ErrorKind::Transfer,
        E::NotReady { .. } | E::Transition { .. } | E::CannotShare => ErrorKind::WrongState,
        _ => ErrorKind::InvalidInput,
    }
}
