//! Blocking queries to a broker about itself, for `ibcmctl` and for a process that is choosing
//! whether to use the broker. Each opens a connection of its own.

use std::path::Path;
use std::time::Instant;

use ibcm_host::Reach;

use crate::protocol::{DEFAULT_TOS, FromBroker, FromClient, VERSIONS};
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

/// Describes the broker at `socket`, or returns `None` if none is running there.
pub fn about(socket: &Path) -> Result<Option<About>> {
    Ok(connect(socket)?.map(|(_, about)| about))
}

/// Lists all that the clients of the broker at `socket` hold, or returns `None` if none is running.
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

/// What a broker tells only its clients.
#[derive(Debug, Default)]
pub struct ClientView {
    /// The value of `ibcmd --tos`.
    pub default_tos: Option<u8>,
    /// The reach of each port, by name. A broker of release 0.1.0 does not tell.
    pub reach: Vec<(String, Reach)>,
}

/// Becomes a client of the broker at a socket for a moment, if one lives there.
pub fn client_view(socket: &Path) -> Result<ClientView> {
    let mut view = ClientView::default();
    let Some((conn, broker)) = connect(socket)? else { return Ok(view) };
    let ports = broker.ports.iter().map(|port| port.id).chain([DEFAULT_TOS, VERSIONS]).collect();
    conn.send_message(&FromClient::Enter("ibcmctl".into(), ports, None));
    let name = |id| Some(broker.ports.iter().find(|port| port.id == id)?.name.clone());
    loop {
        match conn.next()?.0 {
            FromBroker::DefaultTos(tos) => view.default_tos = Some(tos),
            FromBroker::Reach(all) => {
                view.reach =
                    all.into_iter().filter_map(|(id, reach)| Some((name(id)?, reach))).collect()
            }
            _ => return Ok(view),
        }
    }
}

/// Whether the broker at `socket` receives ibcm's own class version. A broker of release 0.1.0 does
/// so only when it runs beside the kernel.
pub fn has_own_version(socket: &Path, broker: &About) -> bool {
    let has_it = |(_, reach): &(String, Reach)| *reach == Reach::OwnsClass;
    broker.beside_kernel || client_view(socket).is_ok_and(|view| view.reach.iter().any(has_it))
}
