//! An ID, and its steps up to the handshake.

use std::fmt;
use std::net::Ipv4Addr;
use std::task::Poll;
use std::time::{Duration, Instant};

use ibcm_cm_core::id::{CallError, Manager, PathQuery};
use ibcm_datapath::Domain;
use ibcm_mad::{Path, Psn};

use ibcm_sys::Mutex;

use super::synchronous::Waiting;
use super::{EventChannel, EventKind, IdKey, IdOptions, IdState};
use crate::runtime::Runtime;
use crate::{Address, Error, ErrorKind, PathRecord, Paths, Resolved, Result, Stack};

/// One end of a connection, or a listener: what a socket is to TCP.
///
/// Dropping it cancels its work, flushes its queue pair and tells the peer, and never waits.
pub struct Id {
    stack: Stack,
    key: IdKey,
    /// Present while it is synchronous.
    pub(super) waiting: Mutex<Option<Waiting>>,
}

/// Turns a host's outcome into its answer, unless that comes later.
fn answer<T, E>(outcome: Result<Poll<T>, E>) -> Option<Result<T, E>> {
    match outcome {
        Ok(Poll::Pending) => None,
        Ok(Poll::Ready(found)) => Some(Ok(found)),
        Err(failure) => Some(Err(failure)),
    }
}

impl Id {
    pub(super) fn new(stack: &Stack, key: IdKey) -> Self {
        Self { stack: stack.clone(), key, waiting: Mutex::default() }
    }

    /// What its events call it.
    pub fn key(&self) -> IdKey {
        self.key
    }

    /// How far it has come.
    pub fn state(&self) -> IdState {
        self.look(|manager| manager.state(self.key)).unwrap_or(IdState::Abandoned)
    }

    /// Changes its options. Each takes effect at the step that uses it.
    pub fn configure(&self, change: impl FnOnce(&mut IdOptions)) -> Result<()> {
        let mut options = self.look(|manager| manager.options(self.key).copied())?;
        change(&mut options);
        if options.psn.is_some_and(|psn| psn.0 > Psn::MASK) {
            return Err(Error::new(ErrorKind::InvalidInput, "a PSN has only 24 bits"));
        }
        Ok(self.look(|manager| manager.options(self.key).map(|held| *held = options))?)
    }

    /// Takes a local address, which may be a wildcard, and a port; 0 picks a free one.
    pub fn bind(&self, address: impl Into<Address>) -> Result<()> {
        let (host, address) = (&self.runtime().host, address.into());
        let kind = self.look(|manager| manager.kind(self.key)).ok_or(CallError::Destroyed)?;
        let sharing =
            self.look(|manager| manager.options(self.key).map(|options| options.sharing))?;
        let binding = host
            .bind(address, kind.port_space, sharing)
            .map_err(|cause| Error::from(cause).during("bind to", address))?;
        Ok(self
            .call(|manager, _| manager.bind(self.key, binding))
            .inspect_err(|_| host.release(&binding))?)
    }

    /// Takes requests; with no `bind` before it, on a free port of any IPv4 address. While `backlog` of them are unread, more are dropped, and their
    /// senders try again. 0 means the most, which is 1,024.
    pub fn listen(&self, backlog: usize) -> Result<()> {
        if self.state() == IdState::Idle {
            self.bind(Ipv4Addr::UNSPECIFIED)?;
        }
        if let Some(binding) = self.look(|manager| manager.binding(self.key)) {
            let listening = self.runtime().host.listen(&binding);
            listening.map_err(|cause| Error::from(cause).during("listen on", binding.address))?;
        }
        Ok(self.call(|manager, _| manager.listen(self.key, backlog))?)
    }

    /// Starts looking for the port that leads to `peer`, binding first if need be. A wildcard or
    /// loopback address stands for this host's first.
    pub fn resolve_address(&self, peer: impl Into<Address>, timeout: Duration) -> Result<()> {
        self.start_resolving(peer.into(), None, timeout, &[])
    }

    /// A failure of one of the kinds `at_once` is the call's, if it is known by then.
    /// A group has no host to find, so `in_its_place` is an address of the port that would join it.
    pub(super) fn start_resolving(
        &self,
        peer: Address,
        in_its_place: Option<Address>,
        timeout: Duration,
        at_once: &[ErrorKind],
    ) -> Result<()> {
        let turn = self.take_turn()?;
        let peer = self.runtime().host.stand_in(peer);
        if self.state() == IdState::Idle {
            self.bind(peer.wildcard())?;
        }
        let pkey = self.look(|manager| manager.options(self.key).map(|options| options.pkey))?;
        let bound = self.call(|manager, _| manager.resolve_address(self.key, peer))?;
        let sought = in_its_place.unwrap_or(peer);
        match answer(self.runtime().host.resolve(self.key, bound, sought, pkey, timeout)) {
            Some(Err(failure)) if at_once.contains(&failure.verdict().0) => {
                self.call(|manager, _| manager.stop_resolving(self.key));
                return Err(Error::from(failure).during("resolve", peer));
            }
            Some(answer) => self.call(|manager, _| manager.address_resolved(self.key, answer)),
            None => {}
        }
        turn.complete(|event| {
            matches!(event, EventKind::AddressResolved | EventKind::AddressError(_))
        })
    }

    /// The ports that the address has led to, from then until the connection is made.
    pub fn resolved(&self) -> Option<Resolved> {
        let resolution = self.look(|manager| manager.resolution(self.key).cloned())?;
        let device = self.runtime().host.device(resolution.port.id).ok()?;
        Some(Resolved::new(&device, resolution, self.peer_address()?))
    }

    /// Starts looking for a path, once the address is resolved.
    pub fn resolve_route(&self, timeout: Duration) -> Result<()> {
        let turn = self.take_turn()?;
        self.ask_for_paths(&self.call(|manager, _| manager.resolve_route(self.key))?, timeout);
        turn.complete(|event| matches!(event, EventKind::RouteResolved | EventKind::RouteError(_)))
    }

    /// For a request that has had no answer: the peer may have another LID by now.
    pub(crate) fn recheck_route(&self, timeout: Duration) {
        self.runtime().doubt(self.key);
        if let Some(query) = self.call(|manager, _| manager.recheck_route(self.key)) {
            self.ask_for_paths(&query, timeout);
        }
    }

    fn ask_for_paths(&self, query: &PathQuery, timeout: Duration) {
        if let Some(answer) = answer(self.runtime().host.path(self.key, query, timeout)) {
            self.call(|manager, now| manager.route_resolved(now, self.key, answer));
        }
    }

    /// What resolving the route has found, until the connection is made: one path, or with
    /// [`IdOptions::all_paths`] every one. The ID takes the first.
    pub fn paths(&self) -> Vec<PathRecord> {
        self.look(|manager| manager.records(self.key))
            .map_or(Vec::new(), |records| records.to_vec())
    }

    /// Takes paths of your own, once the address is resolved, in place of resolving the route or of
    /// what that found. The alternate travels with the request. No event follows.
    pub fn set_paths(&self, primary: impl Into<Paths>, alternate: Option<Paths>) -> Result<()> {
        let primary = self.runtime().link(&primary.into())?;
        let alternate = alternate.map(|paths| self.runtime().link(&paths)).transpose()?;
        Ok(self.call(|manager, _| manager.set_links(self.key, primary, alternate))?)
    }

    /// Moves it to another channel, with its unread events. It is then not synchronous.
    pub fn migrate(&self, to: &EventChannel) -> Result<()> {
        self.stack.require_same(to.stack())?;
        let _turn = self.take_turn()?;
        self.call(|manager, _| manager.migrate(self.key, to.key()))?;
        *self.waiting.lock() = None;
        Ok(())
    }

    /// Our address and port, once bound.
    pub fn local_address(&self) -> Option<Address> {
        self.look(|manager| manager.local_address(self.key))
    }

    /// The peer's address and port.
    pub fn peer_address(&self) -> Option<Address> {
        self.look(|manager| manager.peer_address(self.key))
    }

    /// The path from us to the peer, once the route is resolved or a request has come.
    pub fn path(&self) -> Option<Path> {
        self.look(|manager| Some(manager.link(self.key)?.path))
    }

    /// The protection domain that the stack keeps for the ID's device, once it has one.
    pub fn domain(&self) -> Result<Domain> {
        let port = self.look(|manager| {
            manager.port(self.key).ok_or_else(|| {
                manager.state(self.key).map_or(CallError::Destroyed, CallError::WrongState)
            })
        })?;
        self.runtime().domain(port)
    }

    pub(super) fn stack(&self) -> &Stack {
        &self.stack
    }

    pub(crate) fn runtime(&self) -> &Runtime {
        self.stack.runtime()
    }

    /// For what causes nothing.
    pub(crate) fn look<R>(&self, look: impl FnOnce(&mut Manager<ibcm_host::Error>) -> R) -> R {
        self.runtime().look(|state| look(&mut state.manager))
    }

    pub(crate) fn call<R>(
        &self,
        call: impl FnOnce(&mut Manager<ibcm_host::Error>, Instant) -> R,
    ) -> R {
        self.runtime().with(|state, now| call(&mut state.manager, now))
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        self.runtime().release(self.key);
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Id").field(&self.key).field(&self.state()).finish()
    }
}
