//! Accepts every request, and lets go of what has ended.

use std::time::Duration;

use ibcm::{ErrorKind, Options, Request, Stack, Target};

use super::{Open, SharedQueues, WARMING, on_either, sizes};
use crate::{Context, Failure, Result};

/// Connections that have ended are destroyed in a pause this long, so as to spoil no measurement.
const PAUSE: Duration = Duration::from_millis(200);
/// Or else when there are this many, and twice as many as there were after the last time.
const CROWD: usize = 4096;

pub fn run(
    context: &Context,
    address: &Target,
    options: &Options,
    shared: Option<&SharedQueues>,
) -> Result<()> {
    let (stack, listener) = context.listen_on_stack(address, options)?;
    let (mut open, mut crowd) = (Vec::new(), CROWD);
    loop {
        let patience = if open.is_empty() { Duration::MAX } else { PAUSE };
        let request = listener.next_request_timeout(patience).map_err(Failure::from);
        match request.and_then(|request| accept(&stack, request, shared)) {
            Ok(connection) if open.len() < crowd => {
                open.push(connection);
                continue;
            }
            Ok(connection) => open.push(connection),
            Err(Failure::Interrupted) => return Ok(()),
            Err(failure) if failure.kind() == Some(ErrorKind::TimedOut) => {}
            Err(failure) if failure.kind() == Some(ErrorKind::DeviceRemoved) => {
                return Err(failure);
            }
            Err(failure) => context.warn(failure),
        }
        open.retain(|connection| on_either!(connection, is_open()));
        crowd = CROWD.max(2 * open.len());
    }
}

fn accept(stack: &Stack, request: Request, shared: Option<&SharedQueues>) -> Result<Open> {
    if let Some(shared) = shared {
        let (control, pair) = shared.queue_pair(request.domain())?;
        return Ok(Open::Sharing(request.adopt(control)?.accept_unconfirmed()?, pair));
    }
    let is_warming = request.private_data().starts_with(WARMING);
    let pending = request.prepare(&sizes())?;
    if is_warming {
        stack.fill_pools()?;
    }
    Ok(Open::Own(pending.accept_unconfirmed()?))
}
