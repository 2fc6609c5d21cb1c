//! The states of a connection.

/// The state of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum State {
    /// Our REQ awaits an answer.
    RequestSent,
    /// A REQ awaits the application.
    RequestReceived,
    /// Our REP awaits RTU.
    ReplySent,
    /// A REP awaits the application.
    ReplyReceived,
    /// Both ends may send.
    Established,
    /// Our DREQ awaits DREP.
    DisconnectSent,
    /// A DREQ awaits the application.
    DisconnectReceived,
    /// Over, but its packets may still be in the network.
    TimeWait,
    /// Over.
    Idle,
}

/// A call that the connection's state does not allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("not possible in connection state {0:?}")]
pub struct WrongState(pub State);
