//! Asking a broker about itself.

use std::path::Path;
use std::time::Instant;

use crate::protocol::{DEFAULT_TOS, FromBroker, FromClient};
use crate::socket::{BlockingConn, CALL_TIMEOUT};
use crate::{About, Error, Result, Status};

fn connect(socket: &Path) -> Result<Option<(BlockingConn, About)>> {
    match BlockingConn::start(socket, Instant::now() + CALL_TIMEOUT)? {
        None => Ok(None),
        Some((conn, FromBroker::About(about))) => Ok(Some((conn, about))),
        Some((_, FromBroker::OtherNamespace(_))) => Err(Error::OtherNamespace(socket.into())),
        Some(_) => Err(Error::Garbled),
    }
}

/// The broker that lives at a socket, if one does.
pub fn about(socket: &Path) -> Result<Option<About>> {
    Ok(connect(socket)?.map(|(_, about)| about))
}

/// The broker that lives at a socket, if one does, with all that its clients hold.
pub fn status(socket: &Path) -> Result<Option<Status>> {
    let Some((mut conn, broker)) = connect(socket)? else { return Ok(None) };
    conn.send_message(&FromClient::Status);
    let mut rows = Vec::new();
    loop {
        conn.deadline = Instant::now() + CALL_TIMEOUT;
        match conn.next()?.0 {
            FromBroker::Row(row) => rows.push(row),
            FromBroker::End => return Ok(Some(Status { broker, rows })),
            _ => return Err(Error::Garbled),
        }
    }
}

/// The type of service that the broker at a socket was given. Only a client is told, so this is one
/// for a moment.
pub fn default_tos(socket: &Path) -> Result<Option<u8>> {
    let Some((conn, broker)) = connect(socket)? else { return Ok(None) };
    let ports = broker.ports.iter().map(|port| port.id).chain([DEFAULT_TOS]).collect();
    conn.send_message(&FromClient::Enter("ibcmctl".into(), ports, None));
    Ok(if let FromBroker::DefaultTos(tos) = conn.next()?.0 { Some(tos) } else { None })
}
