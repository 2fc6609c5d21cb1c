//! What the broker knows of one connection.
//!
//! The router builds a record from the MADs that pass. The server stores it in the journal, so the
//! order of its fields is a file format.

use std::time::Duration;

use ibcm_cm_core::id::{Address, IbAddress};
use ibcm_cm_core::{CommIds, Origin, State, Via};
use ibcm_mad::cm::{IpHeader, Request, Transport};
use ibcm_mad::{CommId, Guid, Qpn, Timeout};
use serde::{Deserialize, Serialize};

use crate::Slot;

/// Enough to route a connection's MADs, and to end it if its owner dies.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub(crate) owner: Slot,
    pub(crate) active: bool,
    pub(crate) is_xrc: bool,
    /// The state that the MADs imply. `TimeWait` stands for any way of ending.
    pub(crate) state: State,
    /// Our comm ID and queue pair, once announced.
    pub(crate) ours: Option<(CommId, Qpn)>,
    pub(crate) peer: Option<Peer>,
    /// The port and peer address of our latest MAD.
    pub(crate) via: Via,
    pub(crate) node_guid: Guid,
    pub(crate) transaction_id: u64,
    pub(crate) cm_timeout: Timeout,
    pub(crate) max_cm_retries: u8,
    /// Our address and the peer's.
    pub(crate) addresses: [Address; 2],
    pub(crate) since: Duration,
    pub(crate) retries: u32,
    /// Copies of the peer's request that the owner has been given, and has not turned down.
    pub(crate) copies: u32,
    /// The journal stores this beside the record, because the record's format has no such field.
    #[serde(skip)]
    pub(crate) class_version: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Peer {
    pub origin: Origin,
    pub id: CommId,
    pub node_guid: Guid,
    pub qpn: Qpn,
}

impl Record {
    /// The active side's record of a REQ.
    pub(super) fn of_request(
        now: Duration,
        owner: Slot,
        via: Via,
        (class_version, transaction_id): (u8, u64),
        request: &Request,
    ) -> Self {
        let (path, port) = (&request.primary, request.service_id.port());
        let addresses = match IpHeader::parse(&request.private_data) {
            Ok((header, _)) => [header.source.into(), (header.destination, port).into()],
            Err(_) => [IbAddress::new(path.local_gid, 0), IbAddress::new(path.remote_gid, port)]
                .map(Address::from),
        };
        Self {
            owner,
            active: true,
            is_xrc: request.transport == Transport::ExtendedReliable,
            state: State::RequestSent,
            ours: Some((request.sender, request.qpn)),
            peer: None,
            via,
            node_guid: request.node_guid,
            transaction_id,
            cm_timeout: request.local_cm_timeout,
            max_cm_retries: request.max_cm_retries,
            addresses,
            since: now,
            retries: 0,
            copies: 0,
            class_version,
        }
    }

    /// Turns the active side's record of a REQ into the passive side's.
    pub(super) fn into_passive(self, peer: Peer) -> Self {
        let [theirs, ours] = self.addresses;
        let (state, addresses) = (State::RequestReceived, [ours, theirs]);
        Self { active: false, state, ours: None, peer: Some(peer), addresses, copies: 1, ..self }
    }

    pub(crate) fn comm_ids(&self) -> CommIds {
        let theirs = self.peer.map(|peer| (peer.origin, peer.node_guid, peer.id));
        CommIds { ours: self.ours.map(|(id, _)| id), theirs }
    }

    pub(super) fn is_with(&self, via: &Via, sender: CommId) -> bool {
        self.via.is_same_peer(via) && self.peer.is_some_and(|peer| peer.id == sender)
    }
}
