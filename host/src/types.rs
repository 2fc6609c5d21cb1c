//! The values that pass between a host and its owner.
//!
//! Those that derive `Serialize` also cross the broker's socket, so the order of their fields is
//! part of its protocol.

use std::net::IpAddr;
use std::sync::Arc;

use ibcm_cm_core::id::{Address, Arrival, FoundPaths, IdKey, Resolution};
use ibcm_cm_core::{CommIds, PortId, Via};
use ibcm_mad::cm::{CmMad, PortSpace, RejectReason};
use ibcm_mad::{CommId, Mtu, Path, Pkey};
use ibcm_mcast::Group;

use crate::Result;

/// An event that a host gives its owner: a MAD, an answer that was pending, or a change.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "most are the large one, and none is kept")]
pub enum Input {
    /// A MAD of the CM's class.
    Mad {
        /// The way that it came.
        via: Via,
        /// Its bytes, which may be anything.
        bytes: Vec<u8>,
        /// What they say, unless they are malformed.
        mad: Option<CmMad>,
        /// For a REQ or SIDR_REQ, where it has arrived, or why no listener could take it.
        arrival: Result<Arrival, RejectReason>,
    },
    /// The answer to a `resolve` that was pending.
    Resolved(IdKey, Result<Arc<Resolution>>),
    /// The answer to a `path` that was pending.
    Path(IdKey, Result<FoundPaths>),
    /// The answer to a `join` that was pending, or word that the group has moved.
    Group(IdKey, Address, Result<Group>),
    /// This connection is to be ended: its peer has offered its queue pair to another process, or
    /// may have sent a DREQ that we have missed.
    Stale(CommId),
    /// For a while, only ib_cm received this port's standard MADs, so a DREQ may have been missed.
    AnswersMissed(PortId),
    /// The broker has restarted, and asks whether this has ended meanwhile.
    Recorded(CommIds),
    /// This port's device, of this name, has gone. A new one may get the same number.
    PortRemoved(PortId, String),
    /// A port has come.
    PortAdded(PortId),
    /// This port's P_Keys may be at other indices now.
    PkeysChanged(PortId),
    /// No interface has this address any more.
    AddressRemoved(IpAddr),
    /// The bond with this index has moved to another slave.
    Failover(u32),
}

/// What the log calls a MAD.
pub fn name_of(mad: &Option<CmMad>) -> &'static str {
    mad.as_ref().map_or("a malformed MAD", |mad| mad.message.name())
}

/// Up to three paths that serve together, as a connection's primary or its alternate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Paths {
    /// For our data.
    pub forward: Path,
    /// For the peer's data, from it to us, if that is not the forward path reversed.
    pub reverse: Option<Path>,
    /// For the CM's messages, from the forward path's port, if that is not the forward path.
    pub cm: Option<Path>,
}

impl From<Path> for Paths {
    fn from(forward: Path) -> Self {
        Self { forward, reverse: None, cm: None }
    }
}

/// What a datagram queue pair needs to know of its port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct DatagramParams {
    /// The port's number on its device.
    pub port: u8,
    /// The partition.
    pub pkey: Pkey,
    /// The port's entry for it.
    pub pkey_index: u16,
    /// The port space's Q_Key.
    pub qkey: u32,
    /// The longest datagram.
    pub mtu: Mtu,
}

/// A request to join a multicast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct JoinRequest {
    /// A multicast IP address or GID; a wildcard has the subnet administrator pick one.
    pub group: Address,
    /// The ID's port.
    pub port: PortId,
    /// Its own address there.
    pub local: Address,
    /// Its port space, which the group's GID depends on.
    pub space: PortSpace,
    /// Its partition and Q_Key.
    pub terms: DatagramParams,
    /// Whether it will not receive.
    pub send_only: bool,
}

/// What a host could not send, or has dropped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Losses {
    /// MADs that could not be sent.
    pub unsent: u64,
    /// Malformed ARP and ND frames.
    pub malformed_frames: u64,
    /// Packets with a wrong Q_Key or P_Key, on devices that count them for us.
    pub wrong_keys: u64,
}
