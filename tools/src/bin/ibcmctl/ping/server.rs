//! The server of `ping`. It serves each client on its own thread, until a signal stops it.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use ibcm::{Connection, ErrorKind, Options, Remote, Request, Target};
use serde_json::json;

use super::protocol::{MAX_PING, advertise, next_advert};
use crate::{Context, Failure, Result};

/// Each client takes a thread, and up to [`MAX_PING`] bytes of locked memory.
const MAX_CLIENTS: usize = 1024;
/// A keepalive finds out that a client was killed, so that it stops counting against the limit.
const KEEPALIVE: Duration = Duration::from_secs(10);
const NO_TIMEOUT: Duration = Duration::MAX;

pub fn run(context: &Context, address: &Target, options: &Options) -> Result<()> {
    let listener = context.listen(address, &options.clone().keepalive(KEEPALIVE))?;
    let permits = Arc::new(());
    thread::scope(|scope| {
        loop {
            let request = match listener.next_request() {
                Err(error) if error.kind() == ErrorKind::Stopped => return Ok(()),
                Err(error) if error.kind() == ErrorKind::DeviceRemoved => return Err(error.into()),
                Err(error) => {
                    context.fail(&error.into());
                    continue;
                }
                Ok(request) => request,
            };
            // Dropping a request refuses it.
            if Arc::strong_count(&permits) > MAX_CLIENTS {
                tracing::warn!("refused {}: {MAX_CLIENTS} are connected", request.peer_address());
                continue;
            }
            let permit = permits.clone();
            let client = move || {
                // The client counts against the limit until this is dropped.
                let _permit = permit;
                serve(context, request).map_err(|failure| context.fail(&failure))
            };
            if let Err(cause) = thread::Builder::new().spawn_scoped(scope, client) {
                context.fail(&cause.into());
            }
        }
    })
}

fn serve(context: &Context, request: Request) -> Result<()> {
    let connection = request.accept()?;
    let (peer, mut pings) = (connection.peer_address().to_string(), 0_u64);
    let outcome = loop {
        match echo(&connection, &mut pings) {
            Ok(true) => {}
            Ok(false) | Err(Failure::Interrupted) => break Ok(()),
            // A client may leave as soon as it has the last acknowledgement.
            Err(failure) if failure.kind() == Some(ErrorKind::Closed) => break Ok(()),
            Err(failure) => break Err(failure),
        }
    };
    let json = json!({ "peer": peer, "pings": pings });
    outcome.and(context.result(format_args!("{peer}: {pings} pings answered"), json))
}

/// Answers one ping. Returns whether the client is still there.
fn echo(connection: &Connection, pings: &mut u64) -> Result<bool> {
    let Some(source) = next_advert(connection, NO_TIMEOUT)? else { return Ok(false) };
    if source.length() > MAX_PING.into() {
        let (peer, length) = (connection.peer_address(), source.length());
        let excess = format!("{peer} pings with {length} bytes; the most is {MAX_PING}");
        return Err(Failure::Peer(excess));
    }
    let mut data = vec![0; source.length() as usize];
    connection.read(source, &mut data)?;
    advertise(connection, Remote::default(), NO_TIMEOUT)?;

    let Some(sink) = next_advert(connection, NO_TIMEOUT)? else { return Ok(false) };
    connection.write(sink, &data)?;
    *pings += 1;
    advertise(connection, Remote::default(), NO_TIMEOUT)?;
    Ok(true)
}
