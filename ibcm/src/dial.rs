//! A client's steps from an address to a connection: resolve the address, resolve the route, send
//! the REQ and follow its answer. They are futures, so that the blocking calls in `route` and the
//! async ones in `tokio` run the same code.

use std::time::Duration;

use ibcm_cm_core::id::request_private_data;

use crate::cm::{EventKind, Id, IdState};
use crate::connection::{Connection, Handshake};
use crate::deadline::Deadline;
use crate::{Address, ConnParams, Error, Options, RejectReason, Result, Stack};

/// How long a request goes unanswered before we ask whether its path still holds.
const RECHECK_AFTER: Duration = Duration::from_secs(5);

/// Has a new ID find the port that leads to a peer. Returns the time that is left; if nothing had
/// to be awaited, it does not read the clock again.
pub(crate) async fn resolve_address(
    id: &Id,
    peer: Address,
    options: &Options,
    deadline: Deadline,
) -> Result<Duration> {
    let (runtime, key, left) = (id.runtime(), id.key(), deadline.left());
    if let Some(source) = options.source {
        runtime.bind(key, source)?;
    }
    if runtime.resolve_address(key, peer, None, left, &[])? {
        return Ok(left);
    }
    runtime.resolved(key, IdState::AddressResolved).await?;
    Ok(deadline.left())
}

/// Has a new ID find a path to a peer.
pub(crate) async fn resolve_route(
    id: &Id,
    peer: Address,
    options: &Options,
    deadline: Deadline,
) -> Result<()> {
    let left = resolve_address(id, peer, options, deadline).await?;
    if !id.runtime().resolve_route(id.key(), left)? {
        id.runtime().resolved(id.key(), IdState::RouteResolved).await?;
    }
    options.adjust_for_link(id)
}

/// Resolves a peer, once it is clear that the options' private data fits a request.
pub(crate) async fn route(
    stack: &Stack,
    peer: Address,
    options: &Options,
    deadline: Deadline,
) -> Result<Box<Handshake>> {
    if !options.private_data.is_empty() && !options.for_stream {
        request_private_data(peer, peer, &options.private_data)?;
    }
    let id = options.create_id(stack, None)?;
    resolve_route(&id, peer, options, deadline).await?;
    Handshake::new(id, options)
}

/// Sends the request, and follows its answer. Gives the server's parameters.
pub(crate) async fn request(handshake: &Handshake, deadline: Deadline) -> Result<ConnParams> {
    let (id, runtime) = (&handshake.id, handshake.id.runtime());
    runtime.connect(id.key(), &handshake.parameters(None))?;
    let answer = loop {
        match id.next_event(deadline.or_sooner(Deadline::after(RECHECK_AFTER))).await? {
            Some(EventKind::Unreachable) => return Err(runtime.unanswered(id.key())),
            Some(answer) => break answer.into_result()?,
            None if deadline.has_passed() => {
                runtime.invalidate_path(id.key());
                return Err(runtime.unanswered(id.key()));
            }
            None => runtime.recheck_route(id.key(), deadline.left()),
        }
    };
    let EventKind::Established(Some(params)) = answer else { return Err(Error::unanswered()) };
    Ok(params)
}

/// Connects to one address, with the queues that `prepare` makes. A request that is refused as
/// stale is made once more.
pub(crate) async fn connect<Q>(
    stack: &Stack,
    peer: Address,
    options: &Options,
    deadline: Deadline,
    prepare: fn(&mut Handshake) -> Result<Q>,
) -> Result<Connection<Q>> {
    // While the refused queue pair lives, the device cannot give its number again.
    let mut refused = None;
    loop {
        let mut handshake = route(stack, peer, options, deadline).await?;
        let queues = prepare(&mut handshake)?;
        match request(&handshake, deadline).await {
            Ok(params) => return Ok(Connection { control: handshake.open(params, true)?, queues }),
            Err(error) if refused.is_none() && is_stale(&error) => {
                refused = handshake.queue_pair().cloned();
            }
            Err(error) => return Err(error),
        }
    }
}

fn is_stale(error: &Error) -> bool {
    error.rejection().is_some_and(|rejection| rejection.reason == RejectReason::StaleConnection)
}
