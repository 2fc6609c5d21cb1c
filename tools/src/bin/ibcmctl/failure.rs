//! The error type of every command. `Context::fail` prints it as text or as JSON, and the exit
//! status is then 1.

use std::{fmt, io};

use ibcm::{ErrorKind, RejectReason};
use serde_json::{Value, json};

pub type Result<T> = std::result::Result<T, Failure>;

#[derive(Debug)]
pub enum Failure {
    Library(ibcm::Error),
    /// Standard input or output failed, at this step.
    Terminal(&'static str, io::Error),
    /// The peer broke the command's protocol, or data came back changed.
    Peer(String),
    /// The capture with this name cannot be read.
    Capture(String, ibcm_trace::Error),
    /// Any other failure that the command itself detects, with its kind and its message.
    Setup(ErrorKind, String),
    /// A signal stopped the command.
    Interrupted,
    /// The command has already printed what failed, so only the exit status is left to set.
    InResult,
}

impl Failure {
    pub fn kind(&self) -> Option<ErrorKind> {
        match self {
            Self::Library(error) => Some(error.kind()),
            _ => None,
        }
    }

    pub fn to_json(&self) -> Value {
        let (kind, rejection) = match self {
            Self::Library(error) => (error.kind().name(), error.rejection()),
            Self::Terminal(..) | Self::Capture(_, ibcm_trace::Error::Io(_)) => ("io", None),
            Self::Capture(..) => ("capture", None),
            Self::Setup(kind, _) => (kind.name(), None),
            Self::Peer(_) | Self::InResult => (ErrorKind::Protocol.name(), None),
            Self::Interrupted => ("interrupted", None),
        };
        let reason = rejection.map(|rejection| u16::from(rejection.reason));
        json!({ "kind": kind, "message": self.to_string(), "reject_reason": reason })
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Library(error) => match error.rejection().map(|rejection| rejection.reason) {
                Some(RejectReason::InvalidServiceId) => {
                    write!(f, "{error}; check the port, and that the server has started")
                }
                _ => error.fmt(f),
            },
            Self::Terminal(step, cause) => write!(f, "cannot {step}: {cause}"),
            Self::Capture(name, cause) => write!(f, "cannot read {name}: {cause}"),
            Self::Peer(what) | Self::Setup(_, what) => f.write_str(what),
            Self::InResult => Ok(()),
            Self::Interrupted => f.write_str("interrupted"),
        }
    }
}

impl From<ibcm::Error> for Failure {
    fn from(error: ibcm::Error) -> Self {
        // Only a signal stops the stack under a command.
        if error.kind() == ErrorKind::Stopped { Self::Interrupted } else { Self::Library(error) }
    }
}

impl From<ibcm::datapath::Error> for Failure {
    fn from(error: ibcm::datapath::Error) -> Self {
        ibcm::Error::from(error).into()
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        ibcm::Error::from(error).into()
    }
}

/// The failure for an input or a setting that cannot be used.
pub fn invalid(cause: impl ToString) -> Failure {
    Failure::Setup(ErrorKind::InvalidInput, cause.to_string())
}

pub fn broker_failure(error: ibcm_broker::Error) -> Failure {
    ibcm::Error::from(ibcm_host::Error::from(error)).into()
}
