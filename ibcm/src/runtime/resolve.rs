//! The steps before a handshake: bind, resolve the address, resolve the route. The host is asked
//! with no lock held, as that may take a system call. An answer that comes later goes through
//! `driver`.

use std::task::Poll;
use std::time::Duration;

use ibcm_cm_core::id::{Event, IdKey, IdState, PathQuery};
use ibcm_sys::MutexGuard;

use super::state::Core;
use super::step::Runtime;
use crate::deadline::Deadline;
use crate::{Address, Error, ErrorKind, Result};

impl Runtime {
    pub fn bind(&self, key: IdKey, address: Address) -> Result<()> {
        self.bind_with(&mut self.lock(), key, address)
    }

    fn bind_with(
        &self,
        core: &mut MutexGuard<'_, Core>,
        key: IdKey,
        address: Address,
    ) -> Result<()> {
        let sharing = core.ids.options(key)?.sharing;
        let space = core.ids.kind(key).ok_or_else(Error::stopped)?.port_space;
        let bound = MutexGuard::unlocked(core, || self.host.bind(address, space, sharing));
        let binding = bound.map_err(|cause| Error::from(cause).during("bind to", address))?;
        let taken = core.ids.bind(key, binding);
        Ok(taken.inspect_err(|_| MutexGuard::unlocked(core, || self.host.release(&binding)))?)
    }

    /// Starts looking for the port that leads to `peer`, binding first if need be.
    ///
    /// A group has no host to find, so `sought` is then an address of the port that would join it.
    /// A failure of one of the kinds `at_once` is the call's, if it is known by then.
    /// Returns whether the address is resolved already.
    pub fn resolve_address(
        &self,
        key: IdKey,
        peer: Address,
        sought: Option<Address>,
        timeout: Duration,
        at_once: &[ErrorKind],
    ) -> Result<bool> {
        let peer = self.host.effective_peer(peer);
        let mut core = self.lock();
        if core.ids.state(key) == Some(IdState::Idle) {
            self.bind_with(&mut core, key, peer.wildcard())?;
        }
        let (pkey, bound) = (core.ids.options(key)?.pkey, core.ids.resolve_address(key, peer)?);
        drop(core);
        match self.host.resolve(key, bound, sought.unwrap_or(peer), pkey, timeout) {
            Ok(Poll::Ready(found)) => {
                self.report(|core| core.ids.address_resolved(key, Ok(found)));
                return Ok(true);
            }
            Ok(Poll::Pending) => {}
            Err(failure) if at_once.contains(&failure.classify().0) => {
                self.lock().ids.stop_resolving(key);
                return Err(Error::from(failure).during("resolve", peer));
            }
            Err(failure) => self.report(|core| core.ids.address_resolved(key, Err(failure))),
        }
        Ok(false)
    }

    /// Starts looking for a path, once the address is resolved. Returns whether it is found
    /// already.
    pub fn resolve_route(&self, key: IdKey, timeout: Duration) -> Result<bool> {
        let mut core = self.lock();
        let query = core.ids.resolve_route(key)?;
        let query = self.with_default_tos(core, key, query);
        match self.host.path(key, &query, timeout) {
            Ok(Poll::Ready(found)) => {
                self.report(|core| core.ids.first_route_resolved(key, Ok(found)));
                return Ok(true);
            }
            Ok(Poll::Pending) => {}
            Err(failure) => self.report(|core| core.ids.first_route_resolved(key, Err(failure))),
        }
        Ok(false)
    }

    /// Gives an ID that is ready to connect another peer on this host, to which the way is known at
    /// once.
    pub fn redirect(&self, key: IdKey, peer: Address) -> Result<()> {
        let Poll::Ready(resolution) =
            self.host.resolve(key, peer.wildcard(), peer, None, Duration::ZERO)?
        else {
            return Err(Error::late());
        };
        let mut core = self.lock();
        let query = core.ids.redirect(key, peer, resolution)?;
        let query = self.with_default_tos(core, key, query);
        let Poll::Ready(found) = self.host.path(key, &query, Duration::ZERO)? else {
            return Err(Error::late());
        };
        Ok(self.lock().ids.set_links(key, found.link, None)?)
    }

    /// Gives the lock up, and fills in the host's type of service if the ID has none of its own.
    #[inline]
    fn with_default_tos(
        &self,
        mut core: MutexGuard<'_, Core>,
        key: IdKey,
        mut query: PathQuery,
    ) -> PathQuery {
        let uses_default = core.ids.options(key).is_ok_and(|options| options.uses_default_tos);
        drop(core);
        if uses_default && query.type_of_service == 0 {
            query.type_of_service = self.host.default_tos(query.resolution.port.id);
        }
        query
    }

    /// For a request that has had no answer: the peer may have another LID by now.
    pub fn recheck_route(&self, key: IdKey, timeout: Duration) {
        self.invalidate_path(key);
        let mut core = self.lock();
        let query =
            core.ids.recheck_route(key).map(|query| self.with_default_tos(core, key, query));
        if let Some(Ok(Poll::Ready(found))) = query.map(|it| self.host.path(key, &it, timeout)) {
            self.step(|core, now| core.ids.route_resolved(now, key, Ok(found)));
        }
    }

    /// Has the host drop what it has cached about a link on which nothing answers.
    pub fn invalidate_path(&self, key: IdKey) {
        let link = self.lock().ids.link(key).copied();
        link.iter().for_each(|link| self.host.invalidate_path(link));
    }

    /// Waits until an ID with no channel has resolved its address or its route. The host ends that
    /// in time, with a better error than ours would be.
    pub async fn resolved(&self, key: IdKey, wanted: IdState) -> Result<()> {
        let outcome = self.until(key, Deadline::NEVER, |core| match core.ids.take_event_of(key) {
            Some(Event::AddressFailed(cause) | Event::RouteFailed(cause)) => {
                Some(Err(cause.into()))
            }
            _ => (core.ids.state(key) == Some(wanted)).then_some(Ok(())),
        });
        outcome.await?.ok_or_else(Error::late)?
    }
}
