//! What the async types share: checking the caller's runtime, timeouts, looking names up without
//! blocking, and trying each address of a name on the workers.

use std::net::IpAddr;
use std::ops::ControlFlow::{Break, Continue};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::panic::catch_unwind;
use std::time::Duration;

use ibcm_sys::Wakeup;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;

use super::pool::{self, DropOnWorker};
use crate::address::Failures;
use crate::connection::Handshake;
use crate::deadline::Deadline;
use crate::{Address, Connection, Error, ErrorKind, Options, Result, Stack, ToAddresses, dial};

fn unfit_runtime() -> Error {
    let cause = "ibcm::tokio needs a tokio runtime with I/O and timers enabled; call it inside one";
    Error::new(ErrorKind::WrongState, cause)
}

pub(super) fn runtime() -> Result<Handle> {
    Handle::try_current().map_err(|_| unfit_runtime())
}

/// Has the current runtime watch a descriptor, which must outlive the result.
pub(super) fn watch(descriptor: BorrowedFd<'_>) -> Result<AsyncFd<RawFd>> {
    runtime()?;
    let number = descriptor.as_raw_fd();
    // Only by a panic does tokio tell that a driver is missing.
    let watched = catch_unwind(|| {
        drop(tokio::time::sleep(Duration::ZERO));
        #[allow(
            deprecated,
            reason = "its successor is unsafe; our owners close after they unwatch"
        )]
        AsyncFd::with_interest(number, Interest::READABLE)
    });
    Ok(watched.map_err(|_| unfit_runtime())??)
}

/// Fails before anything is begun that the current runtime could not go on with.
pub(super) fn require_fit_runtime() -> Result<()> {
    watch(Wakeup::new()?.as_fd()).map(drop)
}

/// Gives `None` if the deadline comes first.
pub(super) async fn within<F: Future>(deadline: Deadline, future: F) -> Result<Option<F::Output>> {
    if deadline.0.is_none() {
        return Ok(Some(future.await));
    }
    runtime()?;
    Ok(tokio::time::timeout(deadline.left(), future).await.ok())
}

/// Starts finding a name's addresses.
pub(super) fn addresses(
    stack: &Stack,
    name: &dyn ToAddresses,
) -> impl Future<Output = Result<Vec<Address>>> + use<> {
    let started = runtime().and_then(|runtime| match name.name_to_look_up() {
        None => name.to_addresses(stack).map(Break),
        Some(name) => {
            let is_number = name.0.split('%').next().is_some_and(|ip| ip.parse::<IpAddr>().is_ok());
            let stack = stack.clone();
            let look_up = move || name.to_addresses(&stack);
            Ok(Continue(if is_number {
                pool::run(look_up)
            } else {
                pool::wait_for(&runtime, look_up)
            }))
        }
    });
    async move {
        match started? {
            Break(addresses) => Ok(addresses),
            Continue(job) => job.await.map(DropOnWorker::into_inner),
        }
    }
}

/// Connects to each address of a name in turn.
pub(super) async fn connect<Q: Send + 'static>(
    stack: &Stack,
    peer: impl ToAddresses,
    options: &Options,
    prepare: fn(&mut Handshake) -> Result<Q>,
) -> Result<DropOnWorker<Connection<Q>>> {
    for_each_address(stack, peer, options, move |stack, peer, options, deadline| async move {
        dial::connect(&stack, peer, &options, deadline, prepare).await
    })
    .await
}

/// Has the workers make an attempt with each address of a name in turn, all within the options'
/// timeout.
pub(super) async fn for_each_address<
    T: Send + 'static,
    F: Future<Output = Result<T>> + Send + 'static,
>(
    stack: &Stack,
    peer: impl ToAddresses,
    options: &Options,
    attempt: impl Fn(Stack, Address, Options, Deadline) -> F,
) -> Result<DropOnWorker<T>> {
    require_fit_runtime()?;
    let (deadline, mut failures) = (Deadline::after(options.timeout), Failures::default());
    let found = addresses(stack, &peer);
    for peer in found.await? {
        let job = pool::spawn(attempt(stack.clone(), peer, options.clone(), deadline));
        match job.await {
            Err(error) => failures.add(error.during("connect to", peer)),
            success => return success,
        }
    }
    Err(failures.into_error())
}
