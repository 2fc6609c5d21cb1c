//! The states of a connection. They are those of Linux's `enum ib_cm_state`, without the ones for
//! listening, SIDR and MRAs. `docs/states.md` lists every transition.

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
    /// The connection is over, but its packets may still be in the network.
    TimeWait,
    /// The connection is over, or is not known.
    Idle,
}

/// A call that the connection's state does not allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("not possible in connection state {0:?}")]
pub struct WrongState(pub State);
