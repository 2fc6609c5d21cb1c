//! Sorts the errors of the layers below into kinds.

use std::io;

use ibcm_cm_core::id::{CallError, IdState, Rejection};
use ibcm_datapath::{self as datapath, Refused, Unsubmitted, WcStatus};
use ibcm_host as host;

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
        error.downcast().unwrap_or_else(|error| host::Error::Io(error).into())
    }
}

impl From<Rejection> for Error {
    fn from(rejection: Rejection) -> Self {
        let mut error = Self::new(ErrorKind::Rejected, &rejection);
        error.0.rejection = Some(rejection);
        error
    }
}

impl From<WcStatus> for Error {
    fn from(failure: WcStatus) -> Self {
        let kind =
            if failure == WcStatus::Flushed { ErrorKind::Closed } else { ErrorKind::Transfer };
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
            CallError::WrongState(IdState::Removed) => host::Error::DeviceRemoved.into(),
            // Only a shutdown destroys an ID that its owner still holds.
            CallError::Destroyed => Self::stopped(),
            _ => Self::new(ErrorKind::WrongState, error),
        }
    }
}

impl From<datapath::Error> for Error {
    fn from(error: datapath::Error) -> Self {
        host::Error::from(error).into()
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
        let (kind, cause) = error.classify();
        Self::new(kind, cause)
    }
}
