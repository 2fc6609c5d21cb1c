//! How much one client may hold, and how much all clients of a user other than root.
//!
//! The server calls `Quota::room` before it gives a client anything, so that one user cannot
//! exhaust the broker for the others.

use foldhash::HashMap;
use ibcm_host::ErrorKind;

use super::client_state::ClientState;
use crate::Slot;
use crate::protocol::WireError;

pub(super) struct Quota {
    what: &'static str,
    pub per_client: usize,
    pub per_user: usize,
}

/// The limit for a user is below the 28,232 ports of Linux's default ephemeral range.
pub(super) const BINDINGS: Quota =
    Quota { what: "bound addresses", per_client: 16_384, per_user: 20_480 };
/// IDs that share a port number by `reuse_address`, or on different addresses.
pub(super) const SHARERS: Quota =
    Quota { what: "IDs on one port number", per_client: 1024, per_user: 2048 };
pub(super) const QUERIES: Quota =
    Quota { what: "open lookups", per_client: 16_384, per_user: 32_768 };
pub(super) const GROUPS: Quota = Quota { what: "memberships", per_client: 4096, per_user: 8192 };
/// A client that lets this much pile up asks faster than it reads.
pub(super) const UNREAD: Quota =
    Quota { what: "unread answers", per_client: 1 << 18, per_user: 1 << 19 };
/// A MAD beyond these is dropped, and its sender tries again.
pub(super) const UNREAD_MADS: Quota =
    Quota { what: "unread MADs", per_client: 4096, per_user: 16_384 };

impl Quota {
    /// How much more a client may hold, of what `count` counts. It fails if that is nothing.
    pub fn room(
        &self,
        clients: &HashMap<Slot, ClientState>,
        slot: Slot,
        count: impl Fn(&ClientState) -> usize,
    ) -> Result<usize, WireError> {
        let left = |whom: &str, limit: usize, held: usize| {
            let cause = || format!("ibcmd allows a {whom} {limit} {}; close some", self.what);
            let left = limit.checked_sub(held).filter(|&left| left > 0);
            left.ok_or_else(|| WireError::new(ErrorKind::OutOfResources, cause()))
        };
        let client = &clients[&slot];
        let own = left("process", self.per_client, count(client))?;
        if client.identity.uid == 0 {
            return Ok(own);
        }
        let siblings = clients.values().filter(|it| it.identity.uid == client.identity.uid);
        Ok(own.min(left("user", self.per_user, siblings.map(count).sum())?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_clients_of_a_user_share_a_quota_and_other_users_keep_theirs() {
        let mut clients = HashMap::default();
        let held = [(7, 16_384), (7, 4000), (7, 0), (8, 0), (0, 16_000), (0, 16_000)];
        for (slot, (uid, binding_count)) in (1..).zip(held) {
            let mut client = ClientState { binding_count, ..ClientState::default() };
            client.identity.uid = uid;
            clients.insert(Slot(slot), client);
        }
        let room = |slot| BINDINGS.room(&clients, Slot(slot), |it| it.binding_count).ok();
        assert_eq!([1, 3, 4, 5].map(room), [None, Some(96), Some(16_384), Some(384)]);
    }
}
