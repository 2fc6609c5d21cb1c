//! What happens to IDs when their device is removed, or their address changes.
//!
//! The owner watches for both and calls the manager. Each ID that is affected gets
//! [`Event::AddressFailed`].

use std::time::Instant;

use crate::PortId;

use crate::id::state::Id;
use crate::id::{Address, Event, IdKey, IdState, Manager};

impl<F, T: Default, C: Default> Manager<F, T, C> {
    /// Ends all that the IDs of a port were doing, and gives each its last event.
    pub fn device_removed(&mut self, now: Instant, port: PortId, cause: impl Fn() -> F) {
        for key in self.affected(now, |id| id.port() == Some(port)) {
            self.release_connection(now, key);
            let Ok(id) = self.id(key) else { continue };
            let was = std::mem::replace(&mut id.state, IdState::Removed);
            if let Some(own) = id.binding.filter(|_| was == IdState::Listening) {
                self.stop_listening(key, own);
            }
            self.report(key, Event::AddressFailed(cause()));
        }
        // No DREP can reach these connections, and a new device may reuse their QPNs.
        self.endpoint.forget_port(now, port);
    }

    /// Reports a failure to each ID for whose local address `cause` returns one. The ID keeps its
    /// state.
    pub fn address_changed(&mut self, now: Instant, cause: impl Fn(Address) -> Option<F>) {
        let of = |id: &Id<F, T>| id.local.filter(|_| id.port().is_some()).and_then(&cause);
        for key in self.affected(now, |id| id.state != IdState::Closed && of(id).is_some()) {
            if let Some(cause) = self.ids.get(key.0).and_then(of) {
                self.report(key, Event::AddressFailed(cause));
            }
        }
    }

    /// The affected IDs, oldest first. Affected requests that nobody has read are rejected and
    /// destroyed, and so are not among them.
    fn affected(&mut self, now: Instant, is_affected: impl Fn(&Id<F, T>) -> bool) -> Vec<IdKey> {
        let is_affected = |id: &Id<F, T>| id.state != IdState::Removed && is_affected(id);
        for unread in self.ids_where(|id| id.unread_request().is_some() && is_affected(id)) {
            self.destroy_id(now, unread);
        }
        self.ids_where(is_affected)
    }
}
