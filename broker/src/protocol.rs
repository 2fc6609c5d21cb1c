//! What a broker and its clients say: one value a packet, in postcard's encoding.
//!
//! A variant's place and a struct's fields are the format. Add variants at the end, change none,
//! and `tests/protocol.rs` holds the bytes.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ibcm_cm_core::id::{
    Address, Arrival, Binding, FoundPaths, IdKey, PathQuery, Resolution, Sharing,
};
use ibcm_cm_core::{CommIds, Link, PortId, Via};
use ibcm_host::{DatagramParams, ErrorKind, JoinRequest, Losses, Paths, PortReport, Reach};
use ibcm_mad::cm::{PortSpace, RejectReason};
use ibcm_mad::port::{GidEntry, PortStatus};
use ibcm_mad::{CommId, Gid, Pkey};
use ibcm_mcast::Group;
use serde::{Deserialize, Serialize};

use crate::{About, Row, Slot};

/// The version that this crate speaks.
pub const VERSION: u16 = 1;
/// The longest packet that a client may send.
pub const MAX_CLIENT_PACKET: usize = 1024;
/// The longest that a broker sends.
pub const MAX_BROKER_PACKET: usize = 64 << 10;

/// Among the ports of an `Enter`, it asks to be told of new ones. A broker that cannot tell passes
/// over it, as over any port that it does not serve.
pub const LATER_PORTS: PortId = PortId(u16::MAX);

/// Among the ports of an `Enter`, it asks for [`FromBroker::WelcomeWithLeases`]. A broker that
/// does not know it passes over it, and answers `Welcome`.
pub const LEASES: PortId = PortId(u16::MAX - 1);

/// Among the ports of an `Enter`, it asks for [`FromBroker::DefaultTos`].
pub const DEFAULT_TOS: PortId = PortId(u16::MAX - 2);
/// Among the ports of an `Enter`, it says that the client knows both class versions, and asks for
/// [`FromBroker::Reach`]. To any other client each MAD has version 2, whatever it has on the wire.
pub const VERSIONS: PortId = PortId(u16::MAX - 3);
/// Among the ports of an `Enter`, it says that the client takes no request in class version 2.
pub const OWN_VERSION_ONLY: PortId = PortId(u16::MAX - 4);
const MAGIC: &[u8; 4] = b"ibcm";

/// Each side's first packet, which is the same in every version: a magic word, then the version.
pub fn preamble() -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_be_bytes()].concat()
}

/// The version in a preamble.
pub fn version_in(packet: &[u8]) -> Option<u16> {
    Some(u16::from_be_bytes(packet.strip_prefix(MAGIC)?.try_into().ok()?))
}

/// A value as a packet.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut packet = Vec::new();
    encode_into(value, &mut packet);
    packet
}

/// Replaces the contents of `packet` with a value, and reuses its memory.
pub(crate) fn encode_into(value: &impl Serialize, packet: &mut Vec<u8>) {
    packet.clear();
    *packet = postcard::to_extend(value, std::mem::take(packet))
        .expect("postcard takes every type of the protocol");
}

/// The value that fills a packet.
pub fn decode<'a, T: Deserialize<'a>>(packet: &'a [u8]) -> Option<T> {
    postcard::take_from_bytes(packet).ok().filter(|(_, rest)| rest.is_empty()).map(|(it, _)| it)
}

/// A client's right to its slot, for when the broker has restarted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SlotToken {
    /// The slot.
    pub slot: Slot,
    /// A secret.
    pub token: u64,
}

/// From a client. It starts with `Enter` or `Status`. `Bytes` holds a MAD, or borrows it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[serde(bound(
    serialize = "Bytes: serde_bytes::Serialize",
    deserialize = "Bytes: serde_bytes::Deserialize<'de>"
))]
pub enum FromClient<Bytes = Vec<u8>> {
    /// Asks for a `Row` for each thing held, and then `End`.
    Status,
    /// Becomes a client, with its name and its ports. With a token, `Restored` must follow.
    Enter(String, Vec<PortId>, Option<SlotToken>),
    /// After a restart: it still has this binding, and whether it listens there.
    StillBound(Binding, bool),
    /// After a restart: it is still in this group.
    StillJoined(IdKey, JoinRequest),
    /// It has nothing else.
    Restored,
    /// Awaits a [`Reply`] with the same number, on the second socket.
    Call(u64, Call),
    /// Frees a binding.
    Release(Binding),
    /// Asks for `Resolved`, within this time.
    Ask(IdKey, Query, Duration),
    /// Nothing answers along this link.
    InvalidatePath(Link),
    /// Sends a CM MAD.
    Send(Via, #[serde(with = "serde_bytes")] Bytes),
    /// A connection or request is over.
    Forget(CommIds),
    /// Leaves a group.
    Leave(IdKey, Address),
    /// Its ports are now these.
    Ports(Vec<PortId>),
    /// Asks for `Leased`, for this wildcard. Only after `WelcomeWithLeases`.
    Lease(Address, PortSpace),
}

/// What may take the network's time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Query {
    /// From a bound address to a peer's, in a partition.
    Resolve(Address, Address, Option<Pkey>),
    /// Paths.
    Path(PathQuery),
}

/// The like-named call of [`Host`](crate::Host), with its arguments in order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[expect(missing_docs, reason = "`Host` has them")]
pub enum Call {
    Bind(Address, PortSpace, Sharing),
    EffectivePeer(Address),
    Listen(Binding),
    Link(Paths),
    LookUp(String),
    Losses,
    DatagramParams(PortId, Address, Option<Pkey>, PortSpace),
    FirstAddress(Address),
    GidIndex(PortId, Gid),
    Join(IdKey, JoinRequest, Duration),
    Survey(PortId),
}

/// What a [`Call`] returns.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[expect(missing_docs, reason = "`Host` has them")]
pub enum Reply {
    Failed(WireError),
    /// There is no value. For datagram parameters: ask again. For a join: `Group` will follow.
    Nothing,
    Binding(Binding),
    Address(Address),
    Link(Link),
    Host(Gid, Vec<IpAddr>),
    Losses(Losses),
    DatagramParams(DatagramParams),
    GidIndex(u8),
    Group(Group),
    Port(Report),
}

/// From a broker. It starts with one of the first three.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[expect(clippy::large_enum_variant, reason = "most are the large one, and none is kept")]
#[serde(bound(
    serialize = "Bytes: serde_bytes::Serialize",
    deserialize = "Bytes: serde_bytes::Deserialize<'de>"
))]
pub enum FromBroker<Bytes = Vec<u8>> {
    /// Who it is. For a client that asks for [`LATER_PORTS`], it comes again after `Welcome`, and
    /// with each new port.
    About(About),
    /// The client is in another network namespace.
    OtherNamespace(About),
    /// It has hung up, for this reason.
    Dismissed(String),
    /// Answers `Enter`. It carries the socket for replies and, the first time, a locked file: the
    /// client lives for as long as that is open.
    Welcome(SlotToken),
    /// One line of the status.
    Row(Row),
    /// There are no more.
    End,
    /// A CM MAD, and for a request where it has arrived.
    Mad(Via, #[serde(with = "serde_bytes")] Bytes, Result<Arrival, RejectReason>),
    /// Answers a query for an address.
    Resolved(IdKey, Result<Arc<Resolution>, WireError>),
    /// Answers one for paths.
    Path(IdKey, Result<FoundPaths, WireError>),
    /// A join has ended, or the group has moved.
    Group(IdKey, Address, Result<Group, WireError>),
    /// This connection is to be ended: its peer has offered its queue pair to another client, or
    /// may have sent a DREQ that the client has missed.
    Stale(CommId),
    /// After a restart: the broker has this on record. `Forget` it if it is over.
    Recorded(CommIds),
    /// Answers an `Enter` that names [`LEASES`]. It is `Welcome`, with the table of leases before
    /// the other descriptors. A DREP that the client sends or gets as `LastMad` then stands for its
    /// `Forget`.
    WelcomeWithLeases(SlotToken),
    /// Answers `Lease` with a block of ports, which is short or empty if no more can be had.
    Leased(Address, PortSpace, Vec<u16>),
    /// A DREP, on which the broker has dropped its record. Only after `WelcomeWithLeases`.
    LastMad(Via, #[serde(with = "serde_bytes")] Bytes),
    /// The type of service for connections that set none. If the broker was given one, it comes just
    /// before the welcome of a client that asks for [`DEFAULT_TOS`].
    DefaultTos(u8),
    /// The reach of each port. For a client that names [`VERSIONS`], it comes before the welcome,
    /// and again whenever a port comes.
    Reach(Vec<(PortId, Reach)>),
}

/// A failure.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WireError {
    /// The [name](ErrorKind::name) of its kind.
    pub kind: String,
    /// In words.
    pub cause: String,
}

impl WireError {
    pub(crate) fn new(kind: ErrorKind, cause: impl ToString) -> Self {
        Self { kind: kind.name().into(), cause: cause.to_string() }
    }
}

impl From<ibcm_host::Error> for WireError {
    fn from(error: ibcm_host::Error) -> Self {
        let (kind, cause) = error.classify();
        Self::new(kind, cause)
    }
}

impl From<WireError> for ibcm_host::Error {
    fn from(WireError { kind, cause }: WireError) -> Self {
        Self::Broker { kind: ErrorKind::named(&kind).unwrap_or(ErrorKind::Other), cause }
    }
}

/// A [`PortReport`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report(
    String,
    Option<PortStatus>,
    Vec<GidEntry>,
    Vec<IpAddr>,
    Vec<Pkey>,
    Option<WireError>,
);

impl From<PortReport> for Report {
    fn from(port: PortReport) -> Self {
        let PortReport { name, status, gids, addresses, pkeys, obstacle, .. } = port;
        Self(name, status, gids, addresses, pkeys, obstacle.map(WireError::from))
    }
}

impl From<Report> for PortReport {
    fn from(Report(name, status, gids, addresses, pkeys, obstacle): Report) -> Self {
        Self::new(name, status, gids, addresses, pkeys, obstacle.map(Into::into))
    }
}
