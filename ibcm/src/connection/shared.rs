//! A connection's queues, for calls that wait on any number of threads or tasks.

use ibcm_datapath::{Completion, QueuePair, WcStatus};

use super::{Control, Queues};
use crate::deadline::Deadline;
use crate::queue_lock::{QueueGuard, QueueLock};
use crate::runtime::End;
use crate::{Error, Result};

/// What a connection makes of its completions.
pub(crate) trait Protocol {
    type Tag;

    /// It posts nothing: only a [`View`] says whether the queue pair is still sound.
    fn absorb(&mut self, completion: Completion<Self::Tag>) -> Result<()>;
}

/// Boxed, as it is large and a connection is moved often.
pub(crate) struct Shared<P: Protocol>(Box<QueueLock<Inner<P>>>);

struct Inner<P: Protocol> {
    queues: Queues<P::Tag>,
    protocol: P,
    /// The first error, of which later flushes are only the consequence.
    failure: Option<Error>,
    flushed: bool,
}

/// What a waiting call sees each time that something has changed.
pub(crate) struct View<'a, P: Protocol> {
    pub protocol: &'a mut P,
    pub queue_pair: &'a mut QueuePair<P::Tag>,
    /// Whether it has neither ended nor failed.
    pub is_sound: bool,
    /// Whether a request would reach the peer.
    pub can_send: bool,
    /// Whether the connection was closed in order, and no more completions will come.
    pub closed: bool,
}

impl<P: Protocol> Shared<P> {
    pub fn new(queues: Queues<P::Tag>, protocol: P) -> Self {
        let bell = queues.bell.clone();
        let inner = Inner { queues, protocol, failure: None, flushed: false };
        Self(Box::new(QueueLock::new(inner, bell)))
    }

    /// Changes the protocol's state without waiting, and has the blocked calls look again.
    pub fn change<R: Default>(&self, change: impl FnOnce(&mut P) -> R) -> R {
        let Ok(mut inner) = self.0.lock() else { return R::default() };
        inner.wake_sleeper();
        change(&mut inner.protocol)
    }

    /// Calls `attempt` until it gives something, the connection ends, or the deadline comes.
    pub fn wait<R>(
        &self,
        control: &Control,
        deadline: Deadline,
        mut attempt: impl FnMut(View<'_, P>) -> Result<Option<R>>,
    ) -> Result<R> {
        let mut inner = self.0.lock()?;
        loop {
            if Self::drain(&mut inner, control) {
                // So that the peer does not wait for a connection that is dead.
                control.disconnect();
            }
            if let Some(result) = inner.attempt(control, &mut attempt)? {
                return Ok(result);
            }
            let confirm_by = control.confirmation_deadline();
            if confirm_by.has_passed() {
                return Err(control.give_up());
            }
            if deadline.has_passed() {
                return Err(Error::late());
            }
            inner.sleep(deadline.or_sooner(confirm_by), |inner| inner.queues.completions.arm())?;
        }
    }

    /// Returns whether it has found the first failure, and so ended the connection.
    fn drain(inner: &mut QueueGuard<'_, Inner<P>>, control: &Control) -> bool {
        let Inner { queues: Queues { completions, .. }, protocol, failure, flushed } = &mut **inner;
        let (mut any, mut heard, was_sound) = (false, false, failure.is_none());
        for completion in completions.poll() {
            any = true;
            let status = completion.status;
            heard |= status.is_ok() && completion.kind.is_receive();
            *flushed |= status == Err(WcStatus::Flushed);
            let refused = protocol.absorb(completion).err();
            let failed = status.err().filter(|&cause| cause != WcStatus::Flushed).map(Error::from);
            *failure = failure.take().or(failed).or(refused);
        }
        let has_failed = was_sound && failure.is_some();
        if has_failed {
            control.end(failure.clone());
        }
        if heard && !control.state.is_confirmed() {
            control.establish();
        }
        if any {
            inner.notify();
        }
        has_failed
    }
}

/// The parts of [`Shared::wait`], for a task that sleeps by other means.
#[cfg(feature = "tokio")]
impl<P: Protocol> Shared<P> {
    pub fn bell(&self) -> &ibcm_datapath::Bell {
        self.0.bell()
    }

    /// Takes the completions. Returns whether the caller has to disconnect, after a failure.
    pub fn collect(&self, control: &Control, arm: bool) -> Result<bool> {
        let mut inner = self.0.lock()?;
        if arm {
            inner.queues.completions.arm()?;
        }
        Ok(Self::drain(&mut inner, control))
    }

    /// Calls `attempt` once, and fails if that gives nothing and nothing more can come.
    pub fn attempt<R>(
        &self,
        control: &Control,
        attempt: impl FnOnce(View<'_, P>) -> Result<Option<R>>,
    ) -> Result<Option<R>> {
        self.0.lock()?.attempt(control, attempt)
    }
}

impl<P: Protocol> Inner<P> {
    fn attempt<R>(
        &mut self,
        control: &Control,
        attempt: impl FnOnce(View<'_, P>) -> Result<Option<R>>,
    ) -> Result<Option<R>> {
        let (is_confirmed, end) = (control.state.is_confirmed(), control.state.end());
        let Self { queues: Queues { queue_pair, .. }, protocol, failure, flushed } = self;
        let broken = failure.is_some() || *flushed;
        // Until every request is back, one that succeeded may still be on its way.
        let over = (broken || end.is_some()) && queue_pair.is_idle();
        let closed = over && failure.is_none() && matches!(end, Some(End::Orderly));
        let is_sound = end.is_none() && !broken;
        let can_send = is_confirmed && is_sound;
        let result = attempt(View { protocol, queue_pair, is_sound, can_send, closed })?;
        if result.is_none() && over {
            let cause = failure.clone().or(end.map(End::error));
            return Err(cause.unwrap_or(WcStatus::Flushed.into()));
        }
        Ok(result)
    }
}
