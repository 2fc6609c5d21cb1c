//! A connection under a driver, whatever its protocol.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use ibcm_datapath::Bell;
use ibcm_sys::workers;
use tokio::sync::Notify;

use super::driver::{Driven, Driver, until};
use super::pool::{self, DropOnWorker};
use crate::connection::{Protocol, Shared, View};
use crate::deadline::Deadline;
use crate::{Connection, Error, Result};

/// A protocol that goes on between its callers' polls.
pub(super) trait AsyncProtocol: Protocol<Tag: Send> + Send + Sized + 'static {
    type Waiters: Default + Send + Sync;

    /// Posts what is due, and adds the wakers of those who can go on.
    fn advance(link: &Running<Self>, view: View<'_, Self>, woken: &mut Vec<Waker>) -> Result<()>;

    fn wake_all(link: &Link<Self>);
}

pub(super) type Running<P> = Arc<Driver<Link<P>>>;

pub(super) struct Link<P: AsyncProtocol> {
    pub connection: Connection<Shared<P>>,
    pub waiters: P::Waiters,
    /// Notified only once the connection has ended.
    ending: Notify,
    has_given_up: AtomicBool,
}

impl<P: AsyncProtocol> Link<P> {
    pub fn start(connection: DropOnWorker<Connection<Shared<P>>>) -> Result<Running<P>> {
        Driver::start(connection.map(|connection| {
            let (waiters, ending, has_given_up) = Default::default();
            Self { connection, waiters, ending, has_given_up }
        }))
    }
}

impl<P: AsyncProtocol> Driver<Link<P>> {
    /// Gives `None` if it must wait, and an error if waiting would be in vain.
    pub fn attempt<R>(
        &self,
        attempt: impl FnOnce(View<'_, P>) -> Result<Option<R>>,
    ) -> Result<Option<R>> {
        match self.connection.queues.attempt(&self.connection.control, attempt)? {
            None => self.require_running().map(|()| None),
            result => Ok(result),
        }
    }

    /// Ends the connection now, and has a worker flush and tell the peer.
    pub fn disconnect(self: &Arc<Self>) {
        self.connection.control.end(None);
        let this = self.clone();
        workers::submit(move || this.connection.disconnect());
    }

    /// Ends the connection, and waits until a worker has flushed it and told the peer.
    pub async fn disconnect_and_wait(self: &Arc<Self>) -> Result<()> {
        self.connection.control.end(None);
        let this = self.clone();
        let told = pool::run(move || {
            this.connection.disconnect();
            Ok(())
        });
        told.await.map(DropOnWorker::into_inner)
    }

    /// Waits for the end, and gives its cause.
    pub async fn ended(&self) -> Error {
        let cause = || Ok(self.connection.control.state.require_open().err());
        until(&self.ending, cause).await.unwrap_or_else(|cause| cause)
    }

    /// Waits until the peer knows of the end, or never will.
    pub async fn wait_closed(&self) -> Result<()> {
        until(&self.ending, || match self.connection.control.state.is_closed() {
            true => Ok(Some(())),
            false => self.require_running().map(|()| None),
        })
        .await
    }
}

impl<P: AsyncProtocol> Driven for Link<P> {
    fn bell(&self) -> &Bell {
        self.connection.queues.bell()
    }

    fn turn(this: &Running<P>, arm: bool) -> Result<Deadline> {
        let (connection, mut woken) = (&this.connection, Vec::new());
        connection.queues.collect(&connection.control, arm)?;
        let advanced = this.attempt(|view| P::advance(this, view, &mut woken).map(|()| None::<()>));
        woken.into_iter().for_each(Waker::wake);
        if advanced.is_err() {
            P::wake_all(this);
        }
        if !connection.is_open() {
            this.ending.notify_waiters();
        }
        let confirm_by = connection.control.confirmation_deadline();
        if !confirm_by.has_passed() {
            return Ok(confirm_by);
        }
        if !this.has_given_up.swap(true, Relaxed) {
            let this = this.clone();
            workers::submit(move || drop(this.connection.control.give_up()));
        }
        Ok(Deadline::NEVER)
    }

    fn halt(this: &Running<P>, cause: Error) {
        this.connection.control.end(Some(cause));
        this.disconnect();
        P::wake_all(this);
        this.ending.notify_waiters();
    }
}
