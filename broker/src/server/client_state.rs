//! The server's state for one client: its identity, bindings, groups and open queries.
//!
//! It outlives the client's connection, so that a client can reconnect and keep what it holds.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use ibcm_cm_core::PortId;
use ibcm_cm_core::id::{Address, IdKey};
use ibcm_host::JoinRequest;
use ibcm_mad::{Pkey, ServiceId};
use ibcm_mcast::Group;

use super::conn::ConnKey;
use super::journal::{Bound, Identity};
use crate::leases::Leases;

#[derive(Default)]
pub(super) struct ClientState {
    pub identity: Identity,
    /// Its connection and its socket for replies, unless it is absent.
    pub sockets: Option<(ConnKey, OwnedFd)>,
    /// Whether the client asked for `LATER_PORTS`. Other clients take a second `About` as an error.
    pub follows_ports: bool,
    /// Whether it has named `VERSIONS`, and `OWN_VERSION_ONLY`.
    pub knows_versions: bool,
    pub has_own_version_only: bool,
    /// The table of leases, if the client asked for `LEASES`.
    pub leases: Option<Leases>,
    pub services: HashMap<ServiceId, Vec<Bound>>,
    pub binding_count: usize,
    pub groups: HashMap<(IdKey, Address), Joined>,
    pub open_queries: usize,
    /// When its queries for each partition's broadcast group run out of time.
    pub broadcast_deadlines: HashMap<(PortId, Option<Pkey>), Instant>,
}

impl ClientState {
    pub fn conn(&self) -> Option<ConnKey> {
        self.sockets.as_ref().map(|&(key, _)| key)
    }
}

pub(super) struct Joined {
    /// The key by which the `LocalHost` knows this membership.
    pub key: IdKey,
    pub request: JoinRequest,
    pub group: Option<Group>,
    pub since: Duration,
    /// False from a restart until the client sends `StillJoined`.
    pub is_confirmed: bool,
}
