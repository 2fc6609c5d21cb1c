//! The steps before a handshake: bind, resolve the address, resolve the route.
//!
//! Resolving takes two calls. The first returns what the owner must ask the host, and the second
//! takes the answer. An answer for an ID that has been destroyed meanwhile is ignored.

use std::sync::Arc;
use std::time::Instant;

use crate::Link;
use ibcm_mad::Timeout;
use ibcm_mad::sa::PathRecord;

use crate::id::state::Id;
use crate::id::{
    Address, Binding, CallError, Event, FoundPaths, IdKey, IdState, Manager, PathQuery, Resolution,
};

impl<F, T> Id<F, T> {
    /// Applies the ID's options for the MTU and the ACK timeout to a link.
    pub(crate) fn tuned(&self, mut link: Link) -> Link {
        link.path.mtu = link.path.mtu.min(self.options.mtu.unwrap_or(link.path.mtu));
        // The REQ's ACK timeout comes from the packet lifetime, so the peer's follows ours.
        if let Some(timeout) = self.options.ack_timeout.filter(|timeout| timeout.exponent() > 0) {
            link.path.packet_lifetime = Timeout::from_exponent(timeout.exponent() - 1);
        }
        link
    }
}

impl<F, T: Default, C: Default> Manager<F, T, C> {
    /// Gives a new ID the address and port that the host has set aside for it.
    pub fn bind(&mut self, key: IdKey, binding: Binding) -> Result<(), CallError> {
        let id = self.in_state(key, IdState::Idle)?;
        id.state = IdState::Bound;
        id.binding = Some(binding);
        id.local = Some(binding.address);
        Ok(())
    }

    /// Notes that the host is being asked for `peer`. Returns the address that the ID is bound to.
    pub fn resolve_address(&mut self, key: IdKey, peer: Address) -> Result<Address, CallError> {
        let id = self.in_state(key, IdState::Bound)?;
        let binding = id.binding.ok_or(id.refusal())?;
        id.state = IdState::ResolvingAddress;
        id.peer = Some(peer);
        Ok(if binding.is_loopback() { binding.address.wildcard() } else { binding.address })
    }

    /// Takes the host's answer. After a failure the ID can try another address.
    pub fn address_resolved(&mut self, key: IdKey, answer: Result<Arc<Resolution>, F>) {
        let Ok(id) = self.in_state(key, IdState::ResolvingAddress) else { return };
        match answer {
            Ok(mut resolution) => {
                // For a group, the host has found only our own end.
                let group = id.peer.and_then(|peer| peer.ip()).filter(|ip| ip.is_multicast());
                if let Some(group) = group {
                    Arc::make_mut(&mut resolution).destination = group.into();
                }
                let local = resolution.local.with_port(id.local.map_or(0, |bound| bound.port()));
                id.state = IdState::AddressResolved;
                id.local = Some(local);
                id.resolution = Some(resolution);
                if id.channel.is_some() {
                    self.report(key, Event::AddressResolved);
                }
            }
            Err(failure) => {
                id.state = IdState::Bound;
                self.report(key, Event::AddressFailed(failure));
            }
        }
    }

    /// Cancels [`resolve_address`](Self::resolve_address), with no event.
    pub fn stop_resolving(&mut self, key: IdKey) {
        if let Ok(id) = self.in_state(key, IdState::ResolvingAddress) {
            id.state = IdState::Bound;
        }
    }

    /// Gives an ID that is ready to connect another peer. Returns the question for the new path,
    /// whose answer is for [`set_links`](Self::set_links).
    pub fn redirect(
        &mut self,
        key: IdKey,
        peer: Address,
        resolution: Arc<Resolution>,
    ) -> Result<PathQuery, CallError> {
        let id = self.in_state(key, IdState::RouteResolved)?;
        (id.state, id.peer, id.resolution) =
            (IdState::AddressResolved, Some(peer), Some(resolution));
        self.path_query(key, IdState::AddressResolved)
    }

    /// Reports a route that [`set_links`](Self::set_links) has given.
    pub fn announce_route(&mut self, key: IdKey) {
        self.report(key, Event::RouteResolved);
    }

    /// The result of resolving the address. It is kept until the connection is made.
    pub fn resolution(&self, key: IdKey) -> Option<&Resolution> {
        self.ids.get(key.0)?.resolution.as_deref()
    }

    /// The paths that were found, until the connection is made.
    pub fn records(&self, key: IdKey) -> Option<Arc<[PathRecord]>> {
        self.ids.get(key.0)?.records.clone()
    }

    /// Starts resolving the route, and returns the query for the host.
    pub fn resolve_route(&mut self, key: IdKey) -> Result<PathQuery, CallError> {
        let query = self.path_query(key, IdState::AddressResolved)?;
        self.id(key)?.state = IdState::ResolvingRoute;
        Ok(query)
    }

    /// Returns the path query again, for a REQ that has gone unanswered on the path that was found.
    /// If the answer names other LIDs, the request starts over on those, with no event.
    pub fn recheck_route(&mut self, key: IdKey) -> Option<PathQuery> {
        self.records(key)
            .filter(|_| !self.is_for_datagrams(key))
            .and(self.path_query(key, IdState::Connecting).ok())
    }

    fn path_query(&mut self, key: IdKey, state: IdState) -> Result<PathQuery, CallError> {
        let id = self.in_state(key, state)?;
        let (Some(resolution), Some(local), Some(peer)) = (&id.resolution, id.local, id.peer)
        else {
            return Err(id.refusal());
        };
        Ok(PathQuery {
            resolution: resolution.clone(),
            service_id: peer.service_id(id.kind.port_space),
            source_port: local.port(),
            type_of_service: id.options.type_of_service,
            all: id.options.all_paths,
        })
    }

    /// Takes the host's answer to [`resolve_route`](Self::resolve_route) or
    /// [`recheck_route`](Self::recheck_route).
    pub fn route_resolved(&mut self, now: Instant, key: IdKey, answer: Result<FoundPaths, F>) {
        let Ok(id) = self.in_state(key, IdState::Connecting) else {
            return self.first_route_resolved(key, answer);
        };
        let lids = |link: Link| (link.path.source_lid, link.path.destination_lid);
        if let Ok(FoundPaths { link, .. }) = answer
            && id.link.map(lids) != Some(lids(link))
        {
            id.link = Some(id.tuned(link));
            self.send_req(now, key);
        }
    }

    /// Takes the answer to [`resolve_route`](Self::resolve_route). After a failure the ID can ask
    /// again.
    #[inline]
    pub fn first_route_resolved(&mut self, key: IdKey, answer: Result<FoundPaths, F>) {
        let Ok(id) = self.in_state(key, IdState::ResolvingRoute) else { return };
        match answer {
            Ok(FoundPaths { link, records }) => {
                (id.state, id.link, id.records) =
                    (IdState::RouteResolved, Some(id.tuned(link)), Some(records));
                if id.channel.is_some() {
                    self.report(key, Event::RouteResolved);
                }
            }
            Err(failure) => {
                id.state = IdState::AddressResolved;
                self.report(key, Event::RouteFailed(failure));
            }
        }
    }

    /// Takes the user's own paths, in place of resolving the route or of what that found.
    /// The ID can then connect; no event follows.
    pub fn set_links(
        &mut self,
        key: IdKey,
        primary: Link,
        alternate: Option<Link>,
    ) -> Result<(), CallError> {
        let id = self.id(key)?;
        let is_ready = matches!(id.state, IdState::AddressResolved | IdState::RouteResolved);
        let ends = id.resolution.as_deref().filter(|_| is_ready).ok_or(id.refusal())?;
        if (primary.port.id, primary.path.destination) != (ends.port.id, ends.destination) {
            return Err(CallError::WrongPath("the primary path must join the two resolved ports"));
        }
        alternate.map(|alternate| crate::id::alternate::check(&primary, &alternate)).transpose()?;
        id.alternate = alternate.map(|link| Box::new(id.tuned(link)));
        (id.state, id.link, id.records) = (IdState::RouteResolved, Some(id.tuned(primary)), None);
        Ok(())
    }
}
