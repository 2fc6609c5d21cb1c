//! Sorts the errors of the layers below into kinds.

use std::io;

use ibcm_addr::ResolveError;
use ibcm_cm_id::{CallError, IdState, Rejection};
use ibcm_datapath::{self as datapath, Failure, Refused, Unsubmitted};
use ibcm_host as host;
use ibcm_mad::port::UmadError;
use ibcm_mcast::GroupError;
use ibcm_sa_client::SaError;
use ibcm_softroce::OpenError;

use super::{Error, ErrorKind};

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::Protocol => io::ErrorKind::InvalidData,
            ErrorKind::NoDevice | ErrorKind::NoGid => io::ErrorKind::NotFound,
            ErrorKind::Transfer | ErrorKind::Other => io::ErrorKind::Other,
            _ => Self::from_raw_os_error(error.errno()).kind(),
        };
        Self::new(kind, error)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(|error| Self::system(&error, &error))
    }
}

impl From<Rejection> for Error {
    fn from(rejection: Rejection) -> Self {
        let mut error = Self::new(ErrorKind::Rejected, &rejection);
        error.0.rejection = Some(rejection);
        error
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let kind =
            if failure == Failure::Flushed { ErrorKind::Closed } else { ErrorKind::Transfer };
        let mut error = Self::new(kind, failure);
        error.0.failure = Some(failure);
        error
    }
}

impl From<CallError> for Error {
    fn from(error: CallError) -> Self {
        match error {
            CallError::PrivateData(_) | CallError::FirstByte | CallError::WrongPath(_) => {
                Self::new(ErrorKind::InvalidInput, error)
            }
            CallError::Abandoned => Self::new(ErrorKind::Closed, error),
            CallError::WrongState(IdState::Closed) => {
                Self::new(ErrorKind::Closed, "the connection has ended, or the peer gave up on it")
            }
            // Only a shutdown destroys an ID that its owner still holds.
            CallError::Destroyed => Self::stopped(),
            _ => Self::new(ErrorKind::WrongState, error),
        }
    }
}

impl From<datapath::Error> for Error {
    fn from(error: datapath::Error) -> Self {
        use datapath::Error as E;
        let kind = match &error {
            E::Device { cause, .. } => return Self::system(cause, &error),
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
            E::NotReady { .. } | E::Transition { .. } | E::CannotShare => ErrorKind::WrongState,
            _ => ErrorKind::InvalidInput,
        };
        Self::new(kind, error)
    }
}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error.into()
    }
}

impl<T> From<Unsubmitted<T>> for Error {
    fn from(unsubmitted: Unsubmitted<T>) -> Self {
        unsubmitted.error.into()
    }
}

impl From<host::Error> for Error {
    fn from(error: host::Error) -> Self {
        use host::Error as E;
        let kind = match error {
            E::Datapath(error) => return error.into(),
            E::Io(ref cause)
            | E::Resolve(ResolveError::Io(ref cause))
            | E::Soft(OpenError::System(ref cause))
            | E::Claim { cause: UmadError::Io(ref cause), .. } => {
                return Self::system(cause, &error);
            }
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
            E::NotInPartition { .. } => ErrorKind::NotInPartition,
            E::Subnet(SaError::NoPath { .. }) => ErrorKind::NoRoute,
            E::Group(GroupError::Subnet(cause)) => {
                return Self::new(Self::from(E::Subnet(cause.clone())).kind(), cause);
            }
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
            E::Resolve(ResolveError::Absent(_)) => ErrorKind::HostAbsent,
            _ => ErrorKind::InvalidInput,
        };
        Self::new(kind, error)
    }
}
