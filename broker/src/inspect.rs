//! Asking a broker about itself, without becoming its client.

use std::path::Path;
use std::time::Instant;

use crate::client::PATIENCE;
use crate::protocol::{FromBroker, FromClient};
use crate::socket::Visit;
use crate::{About, Error, Result, Status};

fn visit(socket: &Path) -> Result<Option<(Visit, About)>> {
    match Visit::start(socket, Instant::now() + PATIENCE)? {
        None => Ok(None),
        Some((visit, FromBroker::About(about))) => Ok(Some((visit, about))),
        Some((_, FromBroker::OtherNamespace(_))) => Err(Error::OtherNamespace(socket.into())),
        Some(_) => Err(Error::Garbled),
    }
}

/// The broker that lives at a socket, if one does.
pub fn about(socket: &Path) -> Result<Option<About>> {
    Ok(visit(socket)?.map(|(_, about)| about))
}

/// Likewise, with all that its clients hold.
pub fn status(socket: &Path) -> Result<Option<Status>> {
    let Some((mut visit, broker)) = visit(socket)? else { return Ok(None) };
    visit.say(&FromClient::Status);
    let mut rows = Vec::new();
    loop {
        visit.deadline = Instant::now() + PATIENCE;
        match visit.next()?.0 {
            FromBroker::Row(row) => rows.push(row),
            FromBroker::End => return Ok(Some(Status { broker, rows })),
            _ => return Err(Error::Garbled),
        }
    }
}
