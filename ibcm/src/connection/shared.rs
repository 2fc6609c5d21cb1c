//! A connection's queues, for calls that block on any number of threads.

use std::time::Duration;

use ibcm_datapath::{Completion, Failure, QueuePair, Remote};

use super::life::End;
use super::{Connection, Queues};
use crate::deadline::Deadline;
use crate::gate::{Gate, Hold};
use crate::{Error, Result};

/// What a connection makes of its completions.
pub(crate) trait Protocol {
    type Tag;

    /// The tag of a keepalive, which is an empty RDMA write.
    const PROBE: Self::Tag;

    fn absorb(
        &mut self,
        completion: Completion<Self::Tag>,
        queue_pair: &mut QueuePair<Self::Tag>,
    ) -> Result<()>;
}

pub(crate) struct Shared<P: Protocol>(Gate<Inner<P>>);

struct Inner<P: Protocol> {
    queues: Queues<P::Tag>,
    protocol: P,
    /// The first error, of which later flushes are only the consequence.
    failure: Option<Error>,
    flushed: bool,
    /// When the peer will have been quiet for too long, if a call has had to wait.
    probe_at: Option<Deadline>,
}

/// What a waiting call sees each time that something has changed.
pub(crate) struct View<'a, P: Protocol> {
    pub protocol: &'a mut P,
    pub queue_pair: &'a mut QueuePair<P::Tag>,
    /// Whether a request would reach the peer.
    pub can_send: bool,
    /// Whether the connection was closed in order, and no more completions will come.
    pub closed: bool,
}

impl<P: Protocol> Shared<P> {
    pub fn new(queues: Queues<P::Tag>, protocol: P) -> Self {
        let bell = queues.bell.clone();
        let inner = Inner { queues, protocol, failure: None, flushed: false, probe_at: None };
        Self(Gate::new(inner, bell))
    }

    /// Changes the protocol's state without waiting, and has the waiters look again.
    pub fn change<R: Default>(&self, change: impl FnOnce(&mut P) -> R) -> R {
        let Ok(mut inner) = self.0.hold() else { return R::default() };
        inner.rouse();
        change(&mut inner.protocol)
    }

    /// Calls `attempt` until it gives something, the connection ends, or the deadline comes.
    pub fn wait<Q, R>(
        &self,
        connection: &Connection<Q>,
        deadline: Deadline,
        mut attempt: impl FnMut(View<'_, P>) -> Result<Option<R>>,
    ) -> Result<R> {
        let mut inner = self.0.hold()?;
        loop {
            self.drain(&mut inner, connection);
            let stage = connection.life.now();
            let Inner { queues: Queues { queue_pair, .. }, protocol, failure, flushed, .. } =
                &mut *inner;
            let broken = failure.is_some() || *flushed;
            // Until every request is back, one that succeeded may still be on its way.
            let over = (broken || stage.end.is_some()) && queue_pair.is_idle();
            let closed = over && failure.is_none() && matches!(stage.end, Some(End::Orderly));
            let can_send = stage.confirmed && stage.end.is_none() && !broken;
            if let Some(result) = attempt(View { protocol, queue_pair, can_send, closed })? {
                return Ok(result);
            }
            if over {
                return Err(failure
                    .clone()
                    .or(stage.end.map(End::error))
                    .unwrap_or(Failure::Flushed.into()));
            }
            let awaits_client = !stage.confirmed && stage.end.is_none();
            let confirm_by = if awaits_client { connection.confirm_by } else { Deadline::NEVER };
            if confirm_by.has_passed() {
                return Err(connection.give_up());
            }
            if deadline.has_passed() {
                return Err(Error::late());
            }
            let probe_at = if can_send { inner.probe(connection.keepalive)? } else { confirm_by };
            inner.sleep(deadline.or_sooner(probe_at), |inner| inner.queues.completions.arm())?;
        }
    }

    fn drain<Q>(&self, inner: &mut Hold<'_, Inner<P>>, connection: &Connection<Q>) {
        let Inner {
            queues: Queues { queue_pair, completions, .. },
            protocol,
            failure,
            flushed,
            ..
        } = &mut **inner;
        let (mut any, mut heard) = (false, false);
        for completion in completions.poll() {
            any = true;
            let status = completion.status;
            heard |= status.is_ok() && completion.kind.is_receive();
            *flushed |= status == Err(Failure::Flushed);
            let refused = protocol.absorb(completion, queue_pair).err();
            let failed = status.err().filter(|&cause| cause != Failure::Flushed).map(Error::from);
            if failure.is_none() {
                *failure = failed.or(refused);
                // So that the peer does not wait for a connection that is dead.
                failure.as_ref().inspect(|cause| connection.fail(cause));
            }
        }
        if heard && !connection.life.now().confirmed {
            // The confirmation was lost, or is still on its way.
            connection.id.notify().ok();
            connection.life.confirm();
        }
        if any {
            inner.probe_at = None;
            inner.notify();
        }
    }
}

impl<P: Protocol> Inner<P> {
    /// Only a request finds out that the peer is dead. Returns when to come back.
    fn probe(&mut self, quiet: Option<Duration>) -> Result<Deadline> {
        let queue_pair = &mut self.queues.queue_pair;
        let is_sending = queue_pair.send_room() < queue_pair.sizes().sends as usize;
        let Some(quiet) = quiet.filter(|_| !is_sending) else { return Ok(Deadline::NEVER) };
        let due = *self.probe_at.get_or_insert_with(|| Deadline::after(quiet));
        if due.has_passed() {
            let mut batch = queue_pair.batch();
            batch.write((), Remote::default(), P::PROBE)?;
            batch.submit()?;
        }
        Ok(due)
    }
}

impl<Q> Connection<Q> {
    fn fail(&self, cause: &Error) {
        self.life.end(Some(cause.clone()));
        self.disconnect();
    }
}
