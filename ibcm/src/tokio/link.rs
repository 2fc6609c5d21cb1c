//! A connection under a driver task, whatever its protocol: the calls that copy (`calls`) or the
//! byte stream (`flow`). At each turn it takes the completions, posts what is due and wakes tasks.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use ibcm_datapath::Bell;
use ibcm_sys::workers;

use super::driver::{Driven, Driver};
use super::handle::Handle;
use super::pool::DropOnWorker;
use crate::connection::{Protocol, Shared, View};
use crate::deadline::Deadline;
use crate::runtime::{Background, ConnState, NextTurn};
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
    // It is dropped first, so that the peer is told before the queues are torn down.
    pub connection: Arc<Connection<()>>,
    pub queues: Shared<P>,
    pub waiters: P::Waiters,
    has_given_up: AtomicBool,
}

impl<P: AsyncProtocol> Link<P> {
    pub fn start(connection: DropOnWorker<Connection<Shared<P>>>) -> Result<Running<P>> {
        let link = Driver::start(connection.map(|Connection { control, queues }| {
            let connection = Arc::new(Connection { control, queues: () });
            Self { connection, queues, waiters: Default::default(), has_given_up: false.into() }
        }))?;
        link.connection.control.state.background.get_or_init(|| Running::downgrade(&link));
        Ok(link)
    }
}

impl<P: AsyncProtocol> Driver<Link<P>> {
    /// Gives `None` if it must wait, and an error if waiting would be in vain.
    pub fn attempt<R>(
        &self,
        attempt: impl FnOnce(View<'_, P>) -> Result<Option<R>>,
    ) -> Result<Option<R>> {
        match self.queues.attempt(&self.connection.control, attempt)? {
            None => self.require_running().map(|()| None),
            result => Ok(result),
        }
    }

    pub fn handle(&self) -> Handle {
        Handle::new(self.connection.clone())
    }
}

/// The task serves the queues. But a peer's DREQ must not hide a failure that the task has been too
/// busy to see.
impl<P: AsyncProtocol> Background for Driver<Link<P>> {
    fn catch_up(&self, _: &ConnState) -> Result<NextTurn> {
        Ok(NextTurn::AfterCall)
    }

    fn take_completions(&self) {
        // The end that follows wakes the task, which passes the completions on.
        let _ = self.queues.collect(&self.connection.control, false);
    }
}

impl<P: AsyncProtocol> Driven for Link<P> {
    fn bell(&self) -> &Bell {
        self.queues.bell()
    }

    fn turn(this: &Running<P>, arm: bool) -> Result<(bool, Deadline)> {
        let (connection, mut woken) = (&this.connection, Vec::new());
        let has_completed = this.queues.collect(&connection.control, arm)?;
        let mut deadline = Deadline::NEVER;
        let advanced = this.attempt(|View { protocol, queue_pair, is_sound, can_send, closed }| {
            let view = View { protocol: &mut *protocol, queue_pair, is_sound, can_send, closed };
            P::advance(this, view, &mut woken)?;
            deadline = protocol.deadline();
            Ok(None::<()>)
        });
        woken.into_iter().for_each(Waker::wake);
        if advanced.is_err() {
            P::wake_all(this);
        }
        let confirm_by = connection.control.confirmation_deadline();
        if !confirm_by.has_passed() {
            return Ok((has_completed, confirm_by.or_sooner(deadline)));
        }
        if !this.has_given_up.swap(true, Relaxed) {
            let this = this.clone();
            workers::submit(move || drop(this.connection.control.give_up()));
        }
        Ok((has_completed, Deadline::NEVER))
    }

    fn halt(this: &Running<P>, cause: Error) {
        this.connection.control.end(Some(cause));
        this.handle().disconnect();
        P::wake_all(this);
    }
}
