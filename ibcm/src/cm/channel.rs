//! Event channels.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ibcm_cm_core::id::{self as cm_id, ChannelKey, IdKey};
use ibcm_sys::Condvar;
use ibcm_sys::Wakeup;

use super::handshake::complete_connect;
use super::{Event, EventKind, Id, IdKind, IdState};
use crate::deadline::Deadline;
use crate::runtime::{Runtime, flush};
use crate::{Error, PortError, Result, Stack};

/// Tells a channel's readers whether an event waits. It changes only under the runtime's lock.
#[derive(Default)]
pub(crate) struct Signal {
    changed: Condvar,
    readable: AtomicBool,
    /// Made on demand, so that a channel which is only waited on costs no descriptor.
    descriptor: OnceLock<Wakeup>,
    watcher: OnceLock<Box<dyn Fn(bool) + Send + Sync>>,
}

impl Signal {
    /// Returns whether there are threads to [`wake`](Self::wake).
    pub fn set(&self, readable: bool) -> bool {
        self.watcher.get().inspect(|watcher| watcher(readable));
        if self.readable.swap(readable, Relaxed) != readable {
            self.descriptor.get().inspect(|it| if readable { it.raise() } else { it.clear() });
        }
        readable && self.changed.is_awaited()
    }

    pub fn wake(&self) {
        self.changed.notify_all();
    }
}

/// Waits for a channel's next event, as the state machines have it.
pub(crate) fn take_event(
    runtime: &Runtime,
    channel: ChannelKey,
    deadline: Deadline,
) -> Result<Option<(IdKey, cm_id::Event<ibcm_host::Error>)>> {
    let mut state = runtime.state.lock();
    let signal = state.signals.get(&channel).cloned().ok_or_else(Error::stopped)?;
    loop {
        if state.stopped {
            return Err(Error::stopped());
        }
        if let Some(event) = state.manager.take_event(channel) {
            runtime.pass_on(state);
            return Ok(Some(event));
        }
        if deadline.has_passed() {
            return Ok(None);
        }
        deadline.wait(&signal.changed, &mut state);
    }
}

/// Where the events of any number of IDs wait, in order. Clones share it.
#[derive(Clone)]
pub struct EventChannel(Arc<Registered>);

struct Registered {
    stack: Stack,
    key: ChannelKey,
    signal: Arc<Signal>,
}

impl EventChannel {
    pub(crate) fn new(stack: &Stack) -> Self {
        let signal = Arc::<Signal>::default();
        let key = stack.runtime().look(|state| {
            let key = state.manager.create_channel();
            signal.set(state.stopped);
            state.signals.insert(key, signal.clone());
            key
        });
        Self(Arc::new(Registered { stack: stack.clone(), key, signal }))
    }

    /// Makes an ID whose events come here.
    pub fn create_id(&self) -> Result<Id> {
        self.create_id_of(IdKind::default())
    }

    /// Likewise, in another port space or for another kind of queue pair.
    pub fn create_id_of(&self, kind: IdKind) -> Result<Id> {
        let key = self
            .stack()
            .runtime()
            .look(|state| (!state.stopped).then(|| state.manager.create_id(self.key(), kind)));
        Ok(Id::new(self.stack(), key.ok_or_else(Error::stopped)?))
    }

    /// Waits for the next event. If it is a peer's acceptance, this moves the attached queue pair
    /// to RTS and confirms, on the calling thread.
    pub fn next_event(&self) -> Result<Event> {
        self.next_by(Deadline::NEVER)?.ok_or_else(Error::late)
    }

    /// Likewise, but gives `None` after `timeout`. With zero it only looks.
    pub fn next_event_timeout(&self, timeout: Duration) -> Result<Option<Event>> {
        self.next_by(Deadline::after(timeout))
    }

    /// For poll or epoll: it is readable exactly while an event waits, or once the stack has stopped.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        let signal = &self.0.signal;
        let _no_change_meanwhile = self.stack().runtime().state.lock();
        if let Some(descriptor) = signal.descriptor.get() {
            return Ok(descriptor.as_fd());
        }
        let descriptor = Wakeup::new()?;
        if signal.readable.load(Relaxed) {
            descriptor.raise();
        }
        Ok(signal.descriptor.get_or_init(|| descriptor).as_fd())
    }

    /// For a descriptor of another kind: calls `watcher` under the stack's lock whenever an
    /// event comes or the last one goes, with whether one waits. A channel takes one watcher.
    #[doc(hidden)]
    pub fn watch(&self, watcher: impl Fn(bool) + Send + Sync + 'static) {
        let _no_change_meanwhile = self.stack().runtime().state.lock();
        self.0.signal.readable.load(Relaxed).then(|| watcher(true));
        self.0.signal.watcher.get_or_init(|| Box::new(watcher));
    }

    /// If an event waits, runs `action` under the stack's lock.
    #[doc(hidden)]
    pub fn while_readable(&self, action: impl FnOnce()) {
        let _no_change_meanwhile = self.stack().runtime().state.lock();
        self.0.signal.readable.load(Relaxed).then(action);
    }

    pub(crate) fn next_by(&self, deadline: Deadline) -> Result<Option<Event>> {
        let runtime = self.stack().runtime();
        let Some((mut id, event)) = take_event(runtime, self.key(), deadline)? else {
            return Ok(None);
        };
        let attached = || runtime.look(|state| state.queue_pairs.get(&id).cloned());
        let is_removed =
            || runtime.with(|state, _| state.manager.state(id)) == Some(IdState::Removed);
        let kind = match event {
            cm_id::Event::AddressResolved => EventKind::AddressResolved,
            cm_id::Event::AddressFailed(PortError::DeviceRemoved) if is_removed() => {
                attached().inspect(flush);
                EventKind::DeviceRemoval
            }
            cm_id::Event::AddressFailed(
                cause @ (PortError::AddressRemoved(_) | PortError::Failover(_)),
            ) => EventKind::AddressChange(cause.into()),
            cm_id::Event::AddressFailed(cause) => EventKind::AddressError(cause.into()),
            cm_id::Event::RouteResolved => EventKind::RouteResolved,
            cm_id::Event::RouteFailed(cause) => EventKind::RouteError(cause.into()),
            cm_id::Event::ConnectRequest { listener, terms } => {
                let request = Id::new(self.stack(), id);
                id = listener;
                EventKind::ConnectRequest(request, terms)
            }
            cm_id::Event::ConnectResponse(terms) => match attached() {
                None => EventKind::ConnectResponse(terms),
                Some(queue_pair) => match complete_connect(runtime, id, &queue_pair) {
                    Ok(()) => EventKind::Established(Some(terms)),
                    Err(error) => EventKind::ConnectError(error),
                },
            },
            cm_id::Event::Established => EventKind::Established(None),
            cm_id::Event::Rejected(rejection) => {
                attached().inspect(flush);
                EventKind::Rejected(rejection)
            }
            cm_id::Event::Unreachable => {
                runtime.doubt(id);
                EventKind::Unreachable
            }
            cm_id::Event::AlternateProposed(_)
            | cm_id::Event::AlternateLoaded
            | cm_id::Event::AlternateRefused(_) => {
                let outcome = runtime.follow_alternate(id, &event);
                outcome.map_or_else(EventKind::AlternateError, |()| EventKind::AlternateLoaded)
            }
            cm_id::Event::ServiceFound(terms) => runtime
                .found_service(id, terms)
                .map_or_else(EventKind::LookupError, EventKind::ServiceFound),
            cm_id::Event::ServiceRefused(status, bytes) => {
                EventKind::LookupError(Error::refused_lookup(status, bytes))
            }
            cm_id::Event::Joined(address, group) => EventKind::Joined(address, group),
            cm_id::Event::JoinFailed(address, cause) => EventKind::JoinError(address, cause.into()),
            cm_id::Event::Disconnected => EventKind::Disconnected,
            cm_id::Event::TimeWaitExit => EventKind::TimeWaitExit,
        };
        Ok(Some(Event { id, kind }))
    }

    pub(crate) fn stack(&self) -> &Stack {
        &self.0.stack
    }

    pub(crate) fn key(&self) -> ChannelKey {
        self.0.key
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        self.stack.runtime().look(|state| state.signals.remove(&self.key));
    }
}

impl fmt::Debug for EventChannel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.key().fmt(f)
    }
}
