//! The server of `bench connect`. It accepts every request, and destroys the connections that have
//! ended when it is idle.

use std::time::Duration;

use ibcm::{ErrorKind, Options, Request, Stack, Target};

use super::queues::{Open, SharedQueues, WARM_UP, on_either, sizes};
use crate::{Context, Failure, Result, private_data};

/// Ended connections are destroyed after this long without a request, so that the work does not
/// fall into a measurement.
const PAUSE: Duration = Duration::from_millis(200);
/// If requests never pause, ended connections are destroyed once the server holds this many, or
/// twice as many as the last sweep left, whichever is more.
const SWEEP_THRESHOLD: usize = 4096;

pub fn run(
    context: &Context,
    address: &Target,
    options: &Options,
    shared: Option<&SharedQueues>,
) -> Result<()> {
    let (stack, listener) = context.listen_on_stack(address, options)?;
    let (mut open, mut threshold) = (Vec::new(), SWEEP_THRESHOLD);
    loop {
        let timeout = if open.is_empty() { Duration::MAX } else { PAUSE };
        let request = listener.next_request_timeout(timeout).map_err(Failure::from);
        match request.and_then(|request| accept(&stack, request, shared)) {
            Ok(connection) if open.len() < threshold => {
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
        threshold = SWEEP_THRESHOLD.max(2 * open.len());
    }
}

fn accept(stack: &Stack, request: Request, shared: Option<&SharedQueues>) -> Result<Open> {
    if let Some(shared) = shared {
        let (control, pair) = shared.queue_pair(request.domain())?;
        return Ok(Open::Sharing(request.adopt(control)?.accept_unconfirmed()?, pair));
    }
    let is_warm_up = private_data::message(request.private_data()).starts_with(WARM_UP);
    let pending = request.prepare(&sizes())?;
    if is_warm_up {
        stack.fill_pools()?;
    }
    Ok(Open::Own(pending.accept_unconfirmed()?))
}
