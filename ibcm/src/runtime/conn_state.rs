//! The state of an open connection: confirmed, ended, closed. The runtime writes it under its lock,
//! and the calls that move data read it with no lock. The traits here are how the runtime and a
//! connection's queues call each other.

use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, OnceLock, Weak};

use ibcm_cm_core::id::IdKey;
use ibcm_datapath::{Bell, Keepalive, Sign, WcStatus};
use ibcm_sys::Generation;

use crate::deadline::Deadline;
use crate::{Error, ErrorKind, Result};

/// How a connection ended.
#[derive(Clone, Debug)]
pub(crate) enum End {
    Orderly,
    Failed(Error),
}

impl End {
    /// The error for an operation that the end has cut short.
    pub fn error(self) -> Error {
        match self {
            Self::Orderly => Error::new(ErrorKind::Closed, "the connection has been closed"),
            Self::Failed(error) => error,
        }
    }
}

/// Hears what a connection's completions say, from whichever thread polls them.
pub(crate) trait Monitor: Send + Sync {
    fn on_sign(&self, state: &ConnState, sign: Sign);
}

/// A connection's own queues, for the stack to serve when no call or task does.
pub(crate) trait Background: Send + Sync {
    /// Takes the completions, frees receives and sends what is due. An error ends the connection.
    fn catch_up(&self, state: &ConnState) -> Result<NextTurn>;

    /// Only takes the completions, which may tell of a failure.
    fn take_completions(&self);
}

/// The queues of a datagram socket.
pub(crate) trait Restart: Send + Sync {
    /// Takes the queue pair through RESET to RTS, at another P_Key index.
    fn restart(&self, port: u8, pkey_index: u16) -> Result<()>;
}

/// When queues next need to be served.
pub(crate) enum NextTurn {
    Soon,
    /// The completion queue is armed. If nothing completes, they need a turn at this time.
    AtCompletion(Deadline),
    /// A call asks for it as it returns.
    AfterCall,
}

pub(crate) struct ConnState {
    /// The client is ready.
    confirmed: AtomicBool,
    end: OnceLock<End>,
    /// The peer knows of the end, or never will.
    closed: AtomicBool,
    /// It is rung after each change, for whoever sleeps on the completion queue.
    pub bell: Option<Bell>,
    /// An adopted queue pair has no bell, and its completion queue is told of the end instead. This
    /// says whether that has been done.
    is_end_reported: AtomicBool,
    /// It is notified after each change, for tasks.
    #[cfg(feature = "tokio")]
    pub changed: tokio::sync::Notify,
    /// Only a `QueuePair` has one.
    pub keepalive: OnceLock<Keepalive>,
    /// The queue pair's first failure, kept because it may come before the connection is open.
    pub(super) failure: OnceLock<WcStatus>,
    pub background: OnceLock<Weak<dyn Background>>,
    /// A pooled queue pair has its state before it has an ID.
    pub key: OnceLock<IdKey>,
    /// In a child of `fork`, every connection has failed.
    born: Generation,
}

impl ConnState {
    pub fn new(bell: Option<Bell>) -> Self {
        let (confirmed, end, closed, keepalive, failure, background, key) = Default::default();
        Self {
            confirmed,
            end,
            closed,
            bell,
            is_end_reported: AtomicBool::new(false),
            #[cfg(feature = "tokio")]
            changed: tokio::sync::Notify::new(),
            keepalive,
            failure,
            background,
            key,
            born: Generation::current(),
        }
    }

    /// What tells `monitor` of the signs of this connection's queue pair.
    pub fn reporter(
        self: &Arc<Self>,
        monitor: Weak<dyn Monitor>,
    ) -> impl Fn(Sign) + Send + Sync + use<> {
        let this = Arc::downgrade(self);
        move |sign| {
            if let Some((monitor, state)) = monitor.upgrade().zip(this.upgrade()) {
                monitor.on_sign(&state, sign);
            }
        }
    }

    pub fn background(&self) -> Option<Arc<dyn Background>> {
        self.background.get()?.upgrade()
    }

    pub fn is_confirmed(&self) -> bool {
        self.confirmed.load(Acquire) && !self.born.is_inherited()
    }

    pub fn has_ended(&self) -> bool {
        self.end.get().is_some() || self.born.is_inherited()
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Acquire) || self.born.is_inherited()
    }

    pub fn end(&self) -> Option<End> {
        match self.born.is_inherited() {
            true => Some(End::Failed(Error::stopped())),
            false => self.end.get().cloned(),
        }
    }

    pub fn require_open(&self) -> Result<()> {
        self.end().map_or(Ok(()), |end| Err(end.error()))
    }

    /// Wakes whoever waits for a change.
    pub(super) fn announce(&self) {
        match &self.bell {
            Some(bell) => bell.ring(),
            None => self.end.get().into_iter().for_each(|end| self.report_end(end)),
        }
        #[cfg(feature = "tokio")]
        self.changed.notify_waiters();
    }

    fn report_end(&self, end: &End) {
        if let Some(keepalive) = self.keepalive.get()
            && !self.is_end_reported.swap(true, Release)
        {
            keepalive.report_end(match end {
                End::Orderly => None,
                End::Failed(cause) => Some(cause.clone().into()),
            });
        }
    }

    /// Marks the client as ready, and returns whether that is a change.
    pub(super) fn set_confirmed(&self) -> bool {
        self.keepalive.get().into_iter().for_each(Keepalive::confirm);
        !self.confirmed.swap(true, Release)
    }

    /// Marks the connection as ended, and returns whether that is a change. The first cause stands.
    pub(super) fn set_ended(&self, failure: Option<Error>) -> bool {
        self.end.set(failure.map_or(End::Orderly, End::Failed)).is_ok()
    }

    /// Marks the connection as ended and closed, and returns whether it was not closed before.
    pub(super) fn set_closed(&self, failure: Option<Error>) -> bool {
        self.set_ended(failure);
        !self.closed.swap(true, Release)
    }
}

impl Drop for ConnState {
    /// An adopted queue pair whose connection never opened has an end too.
    fn drop(&mut self) {
        if self.bell.is_none() && !*self.is_end_reported.get_mut() {
            let never = || End::Failed(Error::new(ErrorKind::Closed, "it was never established"));
            self.report_end(&self.end.get().cloned().unwrap_or_else(never));
        }
    }
}

impl fmt::Debug for ConnState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ConnState").field(&self.is_confirmed()).field(&self.end()).finish()
    }
}
