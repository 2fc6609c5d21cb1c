//! The server of `bench latency` and `bench bandwidth`. It serves each client on its own thread, by
//! the plan in that client's REQ.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use ibcm::{ErrorKind, Options, Request, Target};

use super::link::Link;
use super::plan::{Measure, Plan};
use super::{bandwidth, latency};
use crate::{Context, Failure, Result, private_data};

/// Each client may keep a processor busy, and lock 24 MiB.
const MAX_CLIENTS: usize = 8;
/// The server sees none of a one-sided client's requests. A keepalive finds out that such a client
/// was killed, so that it stops counting against `MAX_CLIENTS`.
const KEEPALIVE: Duration = Duration::from_secs(10);

pub fn run(
    context: &Context,
    address: &Target,
    options: &Options,
    timeout: Duration,
) -> Result<()> {
    let (listener, permits) = (context.listen(address, options)?, Arc::new(()));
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
            let permit = (Arc::strong_count(&permits) <= MAX_CLIENTS).then(|| permits.clone());
            let has_permit = permit.is_some();
            let client = move || {
                // The client counts against the limit until this is dropped.
                let _permit = permit;
                match serve(request, has_permit, options, timeout) {
                    // A client leaves as soon as it has its figures.
                    Ok(()) | Err(Failure::Interrupted | Failure::Setup(ErrorKind::Closed, _)) => {}
                    Err(failure) => context.warn(failure),
                }
            };
            if !has_permit {
                client();
            } else if let Err(cause) = thread::Builder::new().spawn_scoped(scope, client) {
                context.warn(cause);
            }
        }
    })
}

fn serve(request: Request, has_permit: bool, options: &Options, timeout: Duration) -> Result<()> {
    let asked = if has_permit {
        Plan::decode(private_data::message(request.private_data()))
    } else {
        Err("the server is full")
    };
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
        Measure::Latency => latency::run_server(&mut link),
        Measure::Bandwidth => bandwidth::run_server(&mut link),
    }?;
    link.wait_ended(timeout)
}
