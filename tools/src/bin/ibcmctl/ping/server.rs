//! The side that echoes, for any number of clients at once.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use ibcm::{Connection, ErrorKind, Options, Remote, Request, Target};
use serde_json::json;

use super::{LARGEST_PING, advertise, next_advert};
use crate::{Context, Failure, Result};

/// Each has a thread, and up to [`LARGEST_PING`] bytes of locked memory.
const MAX_CLIENTS: usize = 1024;
/// So that a client which was killed gives up its seat.
const KEEPALIVE: Duration = Duration::from_secs(10);
const PATIENT: Duration = Duration::MAX;

pub fn run(context: &Context, address: &Target, options: &Options) -> Result<()> {
    let listener = context.listen(address, &options.clone().keepalive(KEEPALIVE))?;
    let seats = Arc::new(());
    thread::scope(|scope| {
        loop {
            let request = match listener.next_request() {
                Err(error) if error.kind() == ErrorKind::Stopped => return Ok(()),
                Err(error) => {
                    context.fail(&error.into());
                    continue;
                }
                Ok(request) => request,
            };
            // Dropping a request refuses it.
            if Arc::strong_count(&seats) > MAX_CLIENTS {
                tracing::warn!("refused {}: {MAX_CLIENTS} are connected", request.peer_address());
                continue;
            }
            let seat = seats.clone();
            let client = move || {
                let _taken_until_the_end = seat;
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
    let Some(source) = next_advert(connection, PATIENT)? else { return Ok(false) };
    if source.length() > LARGEST_PING.into() {
        let (peer, length) = (connection.peer_address(), source.length());
        let excess = format!("{peer} pings with {length} bytes; the most is {LARGEST_PING}");
        return Err(Failure::Peer(excess));
    }
    let mut data = vec![0; source.length() as usize];
    connection.read(source, &mut data)?;
    advertise(connection, Remote::default(), PATIENT)?;

    let Some(sink) = next_advert(connection, PATIENT)? else { return Ok(false) };
    connection.write(sink, &data)?;
    *pings += 1;
    advertise(connection, Remote::default(), PATIENT)?;
    Ok(true)
}
