//! The conversions that turn the errors of the state machines, the host and the datapath into an
//! `Error` of the right kind. The host's and the datapath's are classified by `ibcm_host`.

use std::io;

use ibcm_cm_core::id::{CallError, IdState, Rejection};
use ibcm_datapath::{self as datapath, AsyncEvent, Refused, Unsubmitted, WcStatus};
use ibcm_host as host;

use super::{Detail, Error, ErrorKind};

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.io_kind(), error)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(|error| host::Error::Io(error).into())
    }
}

impl From<Rejection> for Error {
    fn from(rejection: Rejection) -> Self {
        Self::new(ErrorKind::Rejected, &rejection).with(Detail::Rejection(rejection))
    }
}

impl From<WcStatus> for Error {
    fn from(failure: WcStatus) -> Self {
        let kind =
            if failure == WcStatus::Flushed { ErrorKind::Closed } else { ErrorKind::Transfer };
        Self::new(kind, failure).with(Detail::Status(failure))
    }
}

impl Error {
    /// The failure of a queue pair that its device has reported.
    pub(crate) fn of_event(event: AsyncEvent) -> Self {
        Self::new(ErrorKind::Transfer, event).with(Detail::Event(event))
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
        match error {
            datapath::Error::Failed(status) => status.into(),
            other => host::Error::from(other).into(),
        }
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
