//! A device or an address that changes under its IDs. Each hears of it by [`Event::AddressFailed`].

use std::time::Instant;

use crate::PortId;

use crate::id::{Address, Event, IdKey, IdState, Manager};

impl<F> Manager<F> {
    /// Ends all that the IDs of a port were doing. That is their last event.
    pub fn device_removed(&mut self, now: Instant, port: PortId, cause: impl Fn() -> F) {
        for key in self.affected(now, |manager, key| manager.port(key) == Some(port)) {
            self.release_connection(now, key);
            let Ok(id) = self.id(key) else { continue };
            let was = std::mem::replace(&mut id.state, IdState::Removed);
            id.binding
                .filter(|_| was == IdState::Listening)
                .inspect(|&own| self.stop_listening(key, own));
            self.report(key, Event::AddressFailed(cause()));
        }
        // Nothing can answer them, and a device that is made anew may repeat their QPNs.
        self.endpoint.forget_port(now, port);
    }

    /// Tells each ID for whose own address `cause` gives one, and changes nothing.
    pub fn address_changed(&mut self, now: Instant, cause: impl Fn(Address) -> Option<F>) {
        let of = |manager: &Self, key| {
            manager.local_address(key).filter(|_| manager.port(key).is_some()).and_then(&cause)
        };
        let is_over = |manager: &Self, key| manager.state(key) == Some(IdState::Closed);
        for key in
            self.affected(now, |manager, key| !is_over(manager, key) && of(manager, key).is_some())
        {
            of(self, key)
                .into_iter()
                .for_each(|cause| self.report(key, Event::AddressFailed(cause)));
        }
    }

    /// In the order of their making. Requests that nobody has read yet are refused in their place.
    fn affected(&mut self, now: Instant, is_affected: impl Fn(&Self, IdKey) -> bool) -> Vec<IdKey> {
        let mut keys: Vec<_> = self
            .ids()
            .filter(|&key| self.ids[&key].state != IdState::Removed && is_affected(self, key))
            .collect();
        keys.sort();
        keys.retain(|&key| {
            let is_unread =
                matches!(self.ids[&key].events.front(), Some((_, Event::ConnectRequest { .. })));
            is_unread.then(|| self.destroy_id(now, key)).is_none()
        });
        keys
    }
}
