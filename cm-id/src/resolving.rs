//! The steps before a handshake: bind, resolve the address, resolve the route.
//!
//! An answer for an ID that has been destroyed meanwhile is ignored.

use std::net::SocketAddr;

use ibcm_cm_core::Link;
use ibcm_mad::Timeout;

use crate::listening::service_id;
use crate::{Binding, CallError, Event, IdKey, IdState, Manager, PathQuery, Resolution};

impl<F> Manager<F> {
    /// Gives a new ID the address and port that the host has set aside for it.
    pub fn bind(&mut self, key: IdKey, binding: Binding) -> Result<(), CallError> {
        let id = self.in_state(key, IdState::Idle)?;
        id.state = IdState::Bound;
        id.binding = Some(binding);
        id.local = Some(binding.address);
        Ok(())
    }

    /// Notes that the host is being asked for `peer`. Returns the address that the ID is bound to.
    pub fn resolve_address(
        &mut self,
        key: IdKey,
        peer: SocketAddr,
    ) -> Result<SocketAddr, CallError> {
        let id = self.in_state(key, IdState::Bound)?;
        let binding = id.binding.ok_or(id.refusal())?;
        id.state = IdState::ResolvingAddress;
        id.peer = Some(peer);
        Ok(binding.address)
    }

    /// Takes the host's answer. After a failure the ID can try another address.
    pub fn address_resolved(&mut self, key: IdKey, answer: Result<Resolution, F>) {
        let Ok(id) = self.in_state(key, IdState::ResolvingAddress) else { return };
        let event = match answer {
            Ok(resolution) => {
                let mut local = resolution.local;
                local.set_port(id.local.map_or(0, |bound| bound.port()));
                id.state = IdState::AddressResolved;
                id.local = Some(local);
                id.resolution = Some(Box::new(resolution));
                Event::AddressResolved
            }
            Err(failure) => {
                id.state = IdState::Bound;
                Event::AddressFailed(failure)
            }
        };
        self.report(key, event);
    }

    /// Returns the question to put to the host.
    pub fn resolve_route(&mut self, key: IdKey) -> Result<PathQuery, CallError> {
        let id = self.in_state(key, IdState::AddressResolved)?;
        let (Some(resolution), Some(local), Some(peer)) =
            (id.resolution.as_deref(), id.local, id.peer)
        else {
            return Err(id.refusal());
        };
        id.state = IdState::ResolvingRoute;
        Ok(PathQuery {
            resolution: resolution.clone(),
            service_id: service_id(peer.port()),
            source_port: local.port(),
            type_of_service: id.options.type_of_service,
        })
    }

    /// Takes the host's answer. After a failure the ID can ask again.
    pub fn route_resolved(&mut self, key: IdKey, answer: Result<Link, F>) {
        let Ok(id) = self.in_state(key, IdState::ResolvingRoute) else { return };
        let event = match answer {
            Ok(mut link) => {
                link.path.mtu = link.path.mtu.min(id.options.mtu.unwrap_or(link.path.mtu));
                // The request carries the lifetime, so the peer's timeout follows ours.
                if let Some(timeout) =
                    id.options.ack_timeout.filter(|timeout| timeout.exponent() > 0)
                {
                    link.path.packet_lifetime = Timeout::from_exponent(timeout.exponent() - 1);
                }
                id.state = IdState::RouteResolved;
                id.resolution = None;
                id.link = Some(link);
                Event::RouteResolved
            }
            Err(failure) => {
                id.state = IdState::AddressResolved;
                Event::RouteFailed(failure)
            }
        };
        self.report(key, event);
    }
}
