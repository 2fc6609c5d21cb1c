//! A connection's queues, for calls that wait on any number of threads or tasks.
//!
//! `Shared` takes the completions under a lock, and gives each to a `Protocol`: the calls that
//! copy, or the byte stream. A waiting call then gets a `View`, to see whether it can finish.

use std::sync::Arc;

use ibcm_datapath::{Completion, QueuePair, WcStatus};

use super::{Control, Queues};
use crate::deadline::Deadline;
use crate::queue_lock::{QueueGuard, QueueLock};
use crate::runtime::{Background, ConnState, End, NextTurn};
use crate::{Error, Result};

/// As with TCP, this much can be unread before its sender has to wait, however small the writes.
pub(crate) const UNREAD_BYTES: usize = 256 << 10;

/// What a connection makes of its completions.
pub(crate) trait Protocol {
    type Tag;

    /// Takes note of one completion. It must post nothing, as only a `View` says whether the queue
    /// pair is still sound.
    fn absorb(&mut self, completion: Completion<Self::Tag>) -> Result<()>;

    /// Acts on its timer if that is due. A [`View`] follows.
    fn expire(&mut self) {}

    /// When its timer is due.
    fn deadline(&self) -> Deadline {
        Deadline::NEVER
    }
}

/// A protocol whose calls block, so that the stack has to serve it between them.
pub(crate) trait BlockingProtocol: Protocol<Tag: Send> + Send + Sized + 'static {
    /// Frees receives, and sends what must not wait for the next call.
    fn catch_up(view: View<'_, Self>) -> Result<()>;

    /// Whether something is due that no call waits for.
    fn has_unsent(&self) -> bool {
        false
    }
}

pub(crate) struct Shared<P: Protocol>(Arc<QueueLock<Inner<P>>>);

struct Inner<P: Protocol> {
    queues: Queues<P::Tag>,
    protocol: P,
    /// The first error, of which later flushes are only the consequence.
    failure: Option<Error>,
    flushed: bool,
    /// Whether the stack is due to serve these queues soon.
    has_turn_soon: bool,
    /// Whether a call has returned since the stack last served them.
    was_called: bool,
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
        let (failure, flushed, has_turn_soon, was_called) = Default::default();
        let inner = Inner { queues, protocol, failure, flushed, has_turn_soon, was_called };
        Self(Arc::new(QueueLock::new(inner, bell)))
    }

    /// Changes the protocol's state without waiting, and has the blocked calls look again.
    pub fn change<R: Default>(&self, change: impl FnOnce(&mut P) -> R) -> R {
        let Ok(mut inner) = self.0.lock() else { return R::default() };
        inner.wake_sleeper();
        change(&mut inner.protocol)
    }

    /// Takes the completions, and returns whether there were any. It fails if the protocol refuses
    /// one, and that is the first failure. The stack hears of the others from the completion queue.
    fn drain(inner: &mut QueueGuard<'_, Inner<P>>) -> Result<bool> {
        let Inner { queues: Queues { completions, .. }, protocol, failure, flushed, .. } =
            &mut **inner;
        let (mut any, mut outcome) = (false, Ok(()));
        for completion in completions.poll() {
            any = true;
            let status = completion.status;
            *flushed |= status == Err(WcStatus::Flushed);
            let refused = protocol.absorb(completion).err();
            if failure.is_none() {
                outcome = refused.clone().map_or(Ok(()), Err);
                let failed = status.err().filter(|&cause| cause != WcStatus::Flushed);
                *failure = failed.map(Error::from).or(refused);
            }
        }
        protocol.expire();
        if any {
            inner.notify();
        }
        outcome.map(|()| any)
    }
}

impl<P: BlockingProtocol> Shared<P> {
    /// Lets the stack serve the queues while no call does.
    pub fn serve_between_calls(&self, state: &ConnState) {
        state.background.get_or_init(|| Arc::<QueueLock<_>>::downgrade(&self.0));
    }

    /// Calls `attempt` until it gives something, the connection ends, or the deadline comes.
    pub fn wait<R>(
        &self,
        control: &Control,
        deadline: Deadline,
        attempt: impl FnMut(View<'_, P>) -> Result<Option<R>>,
    ) -> Result<R> {
        let mut inner = self.0.lock()?;
        let outcome = Self::repeat(&mut inner, control, deadline, attempt);
        inner.was_called = true;
        if !std::mem::replace(&mut inner.has_turn_soon, true) {
            drop(inner);
            control.id.runtime().catch_up_soon(control.id.key());
        }
        outcome
    }

    fn repeat<R>(
        inner: &mut QueueGuard<'_, Inner<P>>,
        control: &Control,
        deadline: Deadline,
        mut attempt: impl FnMut(View<'_, P>) -> Result<Option<R>>,
    ) -> Result<R> {
        loop {
            if let Err(cause) = Self::drain(inner) {
                control.fail(cause);
            }
            if let Some(result) = inner.attempt(&control.state, &mut attempt)? {
                return Ok(result);
            }
            let confirm_by = control.confirmation_deadline();
            if confirm_by.has_passed() {
                return Err(control.give_up());
            }
            if deadline.has_passed() {
                return Err(Error::late());
            }
            let wake_at = deadline.or_sooner(confirm_by).or_sooner(inner.protocol.deadline());
            inner.sleep(wake_at, |inner| inner.queues.completions.arm())?;
        }
    }
}

impl<P: BlockingProtocol> Background for QueueLock<Inner<P>> {
    fn catch_up(&self, state: &ConnState) -> Result<NextTurn> {
        let mut inner = self.lock()?;
        let next = match std::mem::take(&mut inner.was_called) {
            _ if state.has_ended() => NextTurn::AfterCall,
            true => NextTurn::Soon,
            // The client's RTU causes no completion, so a timer has to look for it.
            false if !state.is_confirmed() && inner.protocol.has_unsent() => NextTurn::Soon,
            false if inner.has_sleeper() => NextTurn::AfterCall,
            false => NextTurn::AtCompletion(Deadline::NEVER),
        };
        inner.has_turn_soon = matches!(next, NextTurn::Soon);
        if matches!(next, NextTurn::AtCompletion(_)) {
            while self.bell().take_notification()? {}
            inner.queues.completions.arm()?;
        }
        // A thread that sleeps on the queue takes the completions itself.
        if !inner.has_sleeper() {
            Shared::drain(&mut inner)?;
        }
        inner.attempt(state, |view| P::catch_up(view).map(Some))?;
        Ok(match next {
            NextTurn::AtCompletion(_) => NextTurn::AtCompletion(inner.protocol.deadline()),
            other => other,
        })
    }

    fn take_completions(&self) {
        // The next call gives the failure, if there is one.
        let _ = self.lock().and_then(|mut inner| {
            inner.wake_sleeper();
            Shared::drain(&mut inner)
        });
    }
}

/// The parts of [`Shared::wait`], for a task that sleeps by other means.
#[cfg(feature = "tokio")]
impl<P: Protocol> Shared<P> {
    pub fn bell(&self) -> &ibcm_datapath::Bell {
        self.0.bell()
    }

    /// Takes the completions, and returns whether there were any.
    pub fn collect(&self, control: &Control, arm: bool) -> Result<bool> {
        let mut inner = self.0.lock()?;
        if arm {
            inner.queues.completions.arm()?;
        }
        Ok(Self::drain(&mut inner).map_err(|cause| control.fail(cause)).unwrap_or(true))
    }

    /// Calls `attempt` once, and fails if that gives nothing and nothing more can come.
    pub fn attempt<R>(
        &self,
        control: &Control,
        attempt: impl FnOnce(View<'_, P>) -> Result<Option<R>>,
    ) -> Result<Option<R>> {
        self.0.lock()?.attempt(&control.state, attempt)
    }
}

impl<P: Protocol> Inner<P> {
    fn attempt<R>(
        &mut self,
        state: &ConnState,
        attempt: impl FnOnce(View<'_, P>) -> Result<Option<R>>,
    ) -> Result<Option<R>> {
        let (is_confirmed, end) = (state.is_confirmed(), state.end());
        let Self { queues: Queues { queue_pair, .. }, protocol, failure, flushed, .. } = self;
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
