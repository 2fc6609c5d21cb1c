//! Errands that wait on the executor, and take their steps on the pool.

use std::net::IpAddr;
use std::ops::ControlFlow::{self, Break, Continue};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::panic::catch_unwind;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;

use super::pool::{Kept, Lane};
use crate::address::Failures;
use crate::cm::EventChannel;
use crate::deadline::Deadline;
use crate::dialing::{Dialing, Prepare};
use crate::errand::{Errand, Progress};
use crate::{Address, Connection, Error, ErrorKind, Options, Result, Stack, ToAddresses};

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
    let started = runtime().and_then(|_| match name.name_to_look_up() {
        None => name.to_addresses(stack).map(Break),
        Some(name) => {
            let is_number = name.0.split('%').next().is_some_and(|ip| ip.parse::<IpAddr>().is_ok());
            let (lane, stack) =
                (if is_number { Lane::Verbs } else { Lane::Lookups }, stack.clone());
            Ok(Continue(lane.run(move || name.to_addresses(&stack))))
        }
    });
    async move {
        match started? {
            Break(addresses) => Ok(addresses),
            Continue(job) => job.await.map(Kept::into_inner),
        }
    }
}

/// An event channel that a runtime watches.
pub(super) struct Events {
    // First, so that it is not watched after it is closed.
    descriptor: AsyncFd<RawFd>,
    channel: Arc<Kept<EventChannel>>,
}

impl Events {
    pub fn new(channel: EventChannel) -> Result<Self> {
        let descriptor = watch(channel.descriptor()?)?;
        Ok(Self { descriptor, channel: Arc::new(Lane::Verbs.keep(channel)) })
    }

    /// Waits until a read of the channel would not.
    pub async fn readable(&self) -> Result<()> {
        while !is_readable(&self.channel) {
            self.descriptor.readable().await?.clear_ready();
        }
        Ok(())
    }

    /// Starts an errand on the pool, and runs it to its end.
    pub async fn follow<E: Errand<Output: Send + 'static> + Send + 'static>(
        &self,
        start: impl FnOnce(&EventChannel) -> Progress<E> + Send + 'static,
    ) -> Result<Kept<E::Output>> {
        let channel = self.channel.clone();
        let mut job = Lane::Verbs.run(move || hasten(start(&channel)?, &channel));
        loop {
            let errand = match job.await?.into_inner() {
                Break(output) => return Ok(Lane::Verbs.keep(output)),
                Continue(errand) => Lane::Verbs.keep(errand),
            };
            let deadline = errand.deadline();
            // The runtime's clock may be paused, and run ahead of ours.
            while !deadline.has_passed()
                && within(deadline, self.readable()).await?.transpose()?.is_none()
            {}
            let channel = self.channel.clone();
            job = Lane::Verbs.run(move || {
                let now = Deadline::after(Duration::ZERO);
                hasten(errand.into_inner().step(&channel, now)?, &channel)
            });
        }
    }
}

fn is_readable(channel: &EventChannel) -> bool {
    let mut readable = channel.stack().is_inherited();
    channel.while_readable(|| readable = true);
    readable
}

/// Takes the steps whose events are there already.
fn hasten<E: Errand>(
    mut progress: ControlFlow<E::Output, E>,
    channel: &EventChannel,
) -> Progress<E> {
    loop {
        match progress {
            Continue(errand) if is_readable(channel) => {
                progress = errand.step(channel, Deadline::after(Duration::ZERO))?;
            }
            _ => return Ok(progress),
        }
    }
}

/// Connects to each address of a name in turn.
pub(super) async fn dial<Q: Send + 'static>(
    stack: &Stack,
    peer: impl ToAddresses,
    options: &Options,
    prepare: Prepare<Q>,
) -> Result<Kept<Connection<Q>>> {
    let (deadline, mut failures) = (Deadline::after(options.timeout), Failures::default());
    let found = addresses(stack, &peer);
    for peer in found.await? {
        let (events, options) = (Events::new(stack.event_channel())?, options.clone());
        let outcome = events.follow(move |channel| {
            Dialing::start(channel, peer, &options, deadline, prepare).map(Continue)
        });
        let outcome = outcome.await.map_err(|error| error.during("connect to", peer));
        if let Some(connection) = failures.note(outcome) {
            return Ok(connection);
        }
    }
    Err(failures.verdict())
}
