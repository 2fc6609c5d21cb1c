//! How much one client may hold, and how much all clients of a user other than root.

use ibcm_host::ErrorKind;

use super::Server;
use super::client_state::ClientState;
use crate::Slot;
use crate::protocol::WireError;

pub(super) struct Quota {
    what: &'static str,
    pub per_client: usize,
    pub per_user: usize,
}

/// A user must leave some of the 28,232 ephemeral ports.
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

impl Server {
    /// How much more a client may hold, of what `count` counts. It fails if that is nothing.
    pub(super) fn room(
        &self,
        slot: Slot,
        quota: &Quota,
        count: impl Fn(&ClientState) -> usize,
    ) -> Result<usize, WireError> {
        let left = |whom: &str, limit: usize, held: usize| {
            let cause = || format!("ibcmd allows a {whom} {limit} {}; close some", quota.what);
            let left = limit.checked_sub(held).filter(|&left| left > 0);
            left.ok_or_else(|| WireError::new(ErrorKind::OutOfResources, cause()))
        };
        let client = &self.clients[&slot];
        let own = left("process", quota.per_client, count(client))?;
        if client.identity.uid == 0 {
            return Ok(own);
        }
        let siblings = self.clients.values().filter(|it| it.identity.uid == client.identity.uid);
        Ok(own.min(left("user", quota.per_user, siblings.map(count).sum())?))
    }

    /// How many packets wait for room in a client's socket.
    pub(super) fn unread_by(&self, client: &ClientState) -> usize {
        client.conn().map_or(0, |key| self.conns[&key].backlog.len())
    }
}
