//! How far a connection has come, and the workers that follow it while the application is busy.

use std::fmt;
use std::sync::OnceLock;

use ibcm_cm_core::id::{Event, IdKey};
use ibcm_datapath::{Bell, Keepalive};
use ibcm_sys::{Condvar, Generation, Mutex};

use crate::cm::take_event;
use crate::deadline::Deadline;
use crate::runtime::Runtime;
use crate::{Error, ErrorKind, PortError};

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

#[derive(Clone, Debug)]
pub(crate) struct Stage {
    /// The client is ready.
    pub confirmed: bool,
    pub end: Option<End>,
    /// The peer knows of the end, or never will.
    pub closed: bool,
    /// How our latest proposal of an alternate path has ended.
    pub alternate: Option<Result<(), Error>>,
}

pub(crate) struct Life {
    stage: Mutex<Stage>,
    changed: Condvar,
    bell: Option<Bell>,
    /// Only queues of our own making have one.
    pub sentry: OnceLock<Keepalive>,
    /// Whose sentry that is. Both may be made before the ID.
    pub key: OnceLock<IdKey>,
    /// In a child of `fork`, a thread that is gone may hold the lock.
    born: Generation,
}

impl Life {
    pub fn new(confirmed: bool, bell: Option<Bell>) -> Self {
        Self {
            stage: Mutex::new(Stage { confirmed, end: None, closed: false, alternate: None }),
            changed: Condvar::new(),
            bell,
            sentry: OnceLock::new(),
            key: OnceLock::new(),
            born: Generation::current(),
        }
    }

    pub fn now(&self) -> Stage {
        self.wait(Deadline::NEVER, |_| true)
    }

    pub fn wait(&self, deadline: Deadline, reached: impl Fn(&Stage) -> bool) -> Stage {
        if self.born.is_inherited() {
            let end = Some(End::Failed(Error::stopped()));
            return Stage { confirmed: false, end, closed: true, alternate: None };
        }
        let mut stage = self.stage.lock();
        while !reached(&stage) && !deadline.has_passed() {
            deadline.wait(&self.changed, &mut stage);
        }
        stage.clone()
    }

    pub fn require_open(&self) -> Result<(), Error> {
        self.now().end.map_or(Ok(()), |end| Err(end.error()))
    }

    pub fn confirm(&self) {
        self.sentry.get().inspect(|sentry| sentry.confirm());
        self.change(|stage| stage.confirmed = true);
    }

    /// Likewise, while nobody can be waiting yet.
    pub fn begin_confirmed(&self) {
        self.sentry.get().inspect(|sentry| sentry.confirm());
        self.stage.lock().confirmed = true;
    }

    /// Sends a keepalive, if the peer is ready for one.
    pub fn probe(&self) -> Result<(), Error> {
        Ok(self.sentry.get().filter(|_| self.now().confirmed).map_or(Ok(()), Keepalive::probe)?)
    }

    pub fn settle_alternate(&self, outcome: Option<Result<(), Error>>) {
        self.change(|stage| stage.alternate = outcome);
    }

    /// The first cause stands.
    pub fn end(&self, failure: Option<Error>) {
        self.change(|stage| _ = stage.end.get_or_insert(failure.map_or(End::Orderly, End::Failed)));
    }

    pub fn close(&self, failure: Option<Error>) {
        self.end(failure);
        self.change(|stage| stage.closed = true);
    }

    fn change(&self, change: impl FnOnce(&mut Stage)) {
        if self.born.is_inherited() {
            return;
        }
        change(&mut self.stage.lock());
        self.changed.notify_all();
        self.bell.as_ref().inspect(|bell| bell.ring());
    }
}

impl fmt::Debug for Life {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.now().fmt(f)
    }
}

/// Takes the events of open connections, and the lookups of datagram sockets, until the stack stops.
pub(crate) fn keep_house(runtime: &Runtime) {
    while let Ok(Some((key, event))) = take_event(runtime, runtime.housekeeping, Deadline::NEVER) {
        if let Event::ConnectRequest { listener, .. } = event {
            runtime.serve_lookup(listener, key);
            continue;
        }
        if runtime.spares.follow(runtime, key, &event) {
            continue;
        }
        let Some(life) = runtime.look(|state| state.lives.get(&key).cloned()) else { continue };
        let failure = match event {
            Event::Established => {
                life.confirm();
                continue;
            }
            // Only a client that was ready can disconnect.
            Event::Disconnected => {
                life.confirm();
                // The peer may be answering a failure of our queue pair, which is the better cause.
                if life.now().end.is_none() {
                    runtime.minder.seek_cause(key);
                }
                None
            }
            Event::Rejected(rejection) => Some(rejection.into()),
            // Hardware bonds carry a connection over, and otherwise its next request finds out.
            Event::AddressFailed(PortError::Failover(_)) => continue,
            Event::AddressFailed(cause) => Some(cause.into()),
            Event::Unreachable => Some(Error::unanswered()),
            Event::AlternateProposed(_) => {
                runtime
                    .follow_alternate(key, &event)
                    .unwrap_or_else(|error| tracing::info!("{error}"));
                continue;
            }
            Event::AlternateLoaded | Event::AlternateRefused(_) => {
                life.settle_alternate(Some(runtime.follow_alternate(key, &event)));
                continue;
            }
            _ => continue,
        };
        // Before the flush, so that whoever sees that knows why.
        life.end(failure);
        runtime.disconnect(key).ok();
        life.close(None);
    }
}
