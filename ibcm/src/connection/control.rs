//! The part of a connection that is the same whatever its queues: its ID, its state, and the ways
//! to wait for that state or to end it. Blocking and async connections both have a `Control`.

use std::sync::Arc;
use std::time::Duration;

use ibcm_datapath::{AsyncEvent, QpControl};
use ibcm_mad::Path;

use crate::cm::Id;
use crate::deadline::Deadline;
use crate::runtime::{ConnState, End};
use crate::{Address, ConnParams, Error, Paths, Result};

pub(crate) struct Control {
    // It is dropped first, so that the peer is told before the queue pair is destroyed.
    pub id: Id,
    pub state: Arc<ConnState>,
    pub queue_pair: QpControl,
    pub local: Address,
    pub peer: Address,
    pub path: Path,
    pub params: ConnParams,
    pub timeout: Duration,
    pub confirm_by: Deadline,
}

impl Control {
    /// Blocks until the state is as wanted or the deadline comes, and returns whether it is.
    pub fn wait(&self, deadline: Deadline, is_reached: impl Fn(&ConnState) -> bool) -> bool {
        let check = |_: &mut _| is_reached(&self.state).then_some(());
        is_reached(&self.state)
            || self.id.runtime().wait_for(self.id.key(), deadline, check).is_some()
    }

    /// Marks the connection as ended, so that it takes no more requests. This neither flushes the
    /// queue pair nor tells the peer, and so is quick.
    #[cfg(feature = "tokio")]
    pub fn end(&self, failure: Option<Error>) {
        if !self.state.has_ended() {
            self.id.runtime().report(|core| core.end(self.id.key(), failure));
        }
    }

    /// Ends the connection with a failure, and has the stack tell the peer.
    pub fn fail(&self, cause: Error) {
        self.id.runtime().fail_connection(self.id.key(), cause);
    }

    pub fn disconnect(&self) {
        // It fails only if the connection has ended already.
        let _ = self.id.runtime().disconnect(self.id.key());
    }

    pub fn follow_async_event(&self, event: AsyncEvent) {
        self.id
            .runtime()
            .quick_step(|core, now| core.follow_async_event(now, self.id.key(), event));
    }

    /// For how long after the flush a packet of ours may still arrive.
    pub fn packet_lifetime(&self) -> Duration {
        self.path.packet_lifetime.duration()
    }

    /// When to give up on a client that has not confirmed.
    pub fn confirmation_deadline(&self) -> Deadline {
        let is_decided = self.state.is_confirmed() || self.state.has_ended();
        if is_decided { Deadline::NEVER } else { self.confirm_by }
    }

    pub fn wait_confirmed(&self) -> Result<()> {
        self.wait(self.confirm_by, |state| state.is_confirmed() || state.has_ended());
        match self.state.end() {
            _ if self.state.is_confirmed() => Ok(()),
            Some(end) => Err(end.error()),
            None => Err(self.give_up()),
        }
    }

    /// Withdraws an acceptance that was not confirmed in time.
    pub fn give_up(&self) -> Error {
        let error = Error::unanswered();
        self.id.runtime().report(|core| core.close(self.id.key(), Some(error.clone())));
        if self.id.reject(&[]).is_err() {
            self.disconnect();
        }
        error
    }

    pub fn load_alternate(&self, paths: Paths) -> Result<()> {
        let (runtime, key) = (self.id.runtime(), self.id.key());
        runtime.lock().entry(key)?.alternate = None;
        self.id.load_alternate(paths)?;
        let outcome = runtime.wait_for(key, Deadline::after(self.timeout), |core| {
            let outcome = core.entry(key).ok().and_then(|entry| entry.alternate.clone());
            outcome.or_else(|| self.state.end().map(End::error).map(Err))
        });
        outcome.unwrap_or_else(|| Err(Error::late()))
    }
}
