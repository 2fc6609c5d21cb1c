//! Does what each client's request asks, on a thread of its own.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use ibcm::{ErrorKind, Options, Request, Target};

use super::link::Link;
use super::plan::{Measure, Plan};
use super::{bandwidth, latency};
use crate::{Context, Failure, Result};

/// Each may spin on a processor, and lock 24 MiB.
const MAX_CLIENTS: usize = 8;
/// So that a killed client, of whose requests we see nothing, gives up its seat.
const KEEPALIVE: Duration = Duration::from_secs(10);

pub fn run(
    context: &Context,
    address: &Target,
    options: &Options,
    timeout: Duration,
) -> Result<()> {
    let (listener, seats) = (context.listen(address, options)?, Arc::new(()));
    thread::scope(|scope| {
        loop {
            let request = match listener.next_request() {
                Ok(request) => request,
                Err(error) if error.kind() == ErrorKind::Stopped => return Ok(()),
                Err(error) if error.kind() == ErrorKind::DeviceRemoved => return Err(error.into()),
                Err(error) => {
                    context.warn(error);
                    continue;
                }
            };
            let seat = (Arc::strong_count(&seats) <= MAX_CLIENTS).then(|| seats.clone());
            let has_seat = seat.is_some();
            let client = move || {
                let _taken_until_the_end = seat;
                match serve(request, has_seat, options, timeout) {
                    // A client leaves as soon as it has its figures.
                    Ok(()) | Err(Failure::Interrupted | Failure::Setup(ErrorKind::Closed, _)) => {}
                    Err(failure) => context.warn(failure),
                }
            };
            if !has_seat {
                client();
            } else if let Err(cause) = thread::Builder::new().spawn_scoped(scope, client) {
                context.warn(cause);
            }
        }
    })
}

fn serve(request: Request, has_seat: bool, options: &Options, timeout: Duration) -> Result<()> {
    let asked =
        if has_seat { Plan::decode(request.private_data()) } else { Err("the server is full") };
    let (plan, theirs) = match asked {
        Ok(asked) => asked,
        Err(why) => {
            let peer = request.peer_address();
            request.reject(why.as_bytes())?;
            return Err(Failure::Peer(format!("refused {peer}: {why}")));
        }
    };
    if plan.is_one_sided() {
        let request = request.options(&options.clone().keepalive(KEEPALIVE))?;
        return Link::accept(request, plan, theirs, timeout)?.wait_ended(Duration::MAX);
    }
    let mut link = Link::accept(request, plan, theirs, timeout)?;
    match plan.measure {
        Measure::Latency => latency::follow(&mut link),
        Measure::Bandwidth => bandwidth::follow(&mut link),
    }?;
    link.wait_ended(timeout)
}
