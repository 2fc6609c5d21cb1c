//! The messages between a broker and its clients. Each packet is one value in postcard's encoding.
//!
//! The order of variants and fields is the wire format, and so is that of the types within them.
//! Add variants only at the end, and change none. `tests/protocol.rs` checks the bytes.
//!
//! A client asks for an optional feature by adding a reserved [`PortId`], such as [`LEASES`], to
//! the ports in its `Enter`. A broker that lacks the feature ignores that ID, as it does any port
//! that it does not serve.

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
/// The longest packet that a broker sends.
pub const MAX_BROKER_PACKET: usize = 64 << 10;

/// In an `Enter`, asks the broker to announce the ports that are added later.
pub const LATER_PORTS: PortId = PortId(u16::MAX);

/// In an `Enter`, asks for [`FromBroker::WelcomeWithLeases`]. A broker without leases answers
/// `Welcome`.
pub const LEASES: PortId = PortId(u16::MAX - 1);

/// In an `Enter`, asks for [`FromBroker::DefaultTos`].
pub const DEFAULT_TOS: PortId = PortId(u16::MAX - 2);
/// In an `Enter`, says that the client knows both class versions, and asks for
/// [`FromBroker::Reach`]. Any other client sees version 2 in every MAD, whatever the wire has.
pub const VERSIONS: PortId = PortId(u16::MAX - 3);
/// In an `Enter`, says that the client takes no request in class version 2.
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

/// Encodes a value as a packet.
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

/// Decodes a packet. Returns `None` if it is malformed or has bytes left over.
pub fn decode<'a, T: Deserialize<'a>>(packet: &'a [u8]) -> Option<T> {
    postcard::take_from_bytes(packet).ok().filter(|(_, rest)| rest.is_empty()).map(|(it, _)| it)
}

/// The proof with which a client reclaims its slot after the broker has restarted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SlotToken {
    /// The slot.
    pub slot: Slot,
    /// A random number that only the client and the broker's journal know.
    pub token: u64,
}

/// A message from a client. The first is `Enter` or `Status`. `Bytes` holds or borrows a MAD.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[serde(bound(
    serialize = "Bytes: serde_bytes::Serialize",
    deserialize = "Bytes: serde_bytes::Deserialize<'de>"
))]
pub enum FromClient<Bytes = Vec<u8>> {
    /// Asks for a `Row` for each thing held, and then `End`.
    Status,
    /// Registers as a client, with the process's name and the ports that it wants. A client that
    /// reconnects gives its token, lists what it still holds, and then sends `Restored`.
    Enter(String, Vec<PortId>, Option<SlotToken>),
    /// After a restart: the client still has this binding. The flag says whether it listens.
    StillBound(Binding, bool),
    /// After a restart: the client is still in this group.
    StillJoined(IdKey, JoinRequest),
    /// After a restart: the list is complete, and the broker frees whatever was not named.
    Restored,
    /// Makes a call. The [`Reply`] has the same number, and comes on the socket for replies.
    Call(u64, Call),
    /// Frees a binding.
    Release(Binding),
    /// Starts a query, which `Resolved` or `Path` answers within this time.
    Ask(IdKey, Query, Duration),
    /// Reports that nothing answers on this link, so that its cached path is dropped.
    InvalidatePath(Link),
    /// Sends a CM MAD.
    Send(Via, #[serde(with = "serde_bytes")] Bytes),
    /// Reports that a connection or request is over, so that its record is dropped.
    Forget(CommIds),
    /// Leaves a group.
    Leave(IdKey, Address),
    /// Replaces the list of ports that the client uses.
    Ports(Vec<PortId>),
    /// Asks for `Leased`, for this wildcard. Only after `WelcomeWithLeases`.
    Lease(Address, PortSpace),
}

/// A lookup that may have to wait for the network, and so is answered asynchronously.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Query {
    /// Resolves an address: the bound address, the peer's, and optionally the partition.
    Resolve(Address, Address, Option<Pkey>),
    /// Finds the paths to a resolved address.
    Path(PathQuery),
}

/// A call of the [`Host`](crate::Host) method of the same name, with its arguments in order.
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

/// A message from a broker. The first is `About`, `OtherNamespace` or `Dismissed`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[expect(clippy::large_enum_variant, reason = "most are the large one, and none is kept")]
#[serde(bound(
    serialize = "Bytes: serde_bytes::Serialize",
    deserialize = "Bytes: serde_bytes::Deserialize<'de>"
))]
pub enum FromBroker<Bytes = Vec<u8>> {
    /// Describes the broker. A client that asks for [`LATER_PORTS`] gets it again after `Welcome`,
    /// and with each new port.
    About(About),
    /// The client is in another network namespace.
    OtherNamespace(About),
    /// The broker is closing the connection, for this reason.
    Dismissed(String),
    /// Answers `Enter`. It carries the socket for replies and, the first time, a locked file. The
    /// broker counts the client as alive for as long as that file is open.
    Welcome(SlotToken),
    /// One line of the status.
    Row(Row),
    /// The status is complete.
    End,
    /// A CM MAD. For a request, the last field says where it arrived or why it must be rejected.
    Mad(Via, #[serde(with = "serde_bytes")] Bytes, Result<Arrival, RejectReason>),
    /// Answers a query for an address.
    Resolved(IdKey, Result<Arc<Resolution>, WireError>),
    /// Answers a query for paths.
    Path(IdKey, Result<FoundPaths, WireError>),
    /// A join has ended, or the group has moved.
    Group(IdKey, Address, Result<Group, WireError>),
    /// This connection is to be ended: its peer has offered its queue pair to another client, or
    /// may have sent a DREQ that the client has missed.
    Stale(CommId),
    /// After a restart: the broker has a record of this connection. The client answers `Forget` if
    /// the connection is over.
    Recorded(CommIds),
    /// Replaces `Welcome` for an `Enter` that names [`LEASES`]. The table of leases comes before
    /// the other descriptors. Such a client need not send `Forget` after it has sent a DREP, or
    /// received one as `LastMad`.
    WelcomeWithLeases(SlotToken),
    /// Answers `Lease` with a block of ports, which is short or empty if no more can be had.
    Leased(Address, PortSpace, Vec<u16>),
    /// A DREP, on which the broker has dropped its record. Only after `WelcomeWithLeases`.
    LastMad(Via, #[serde(with = "serde_bytes")] Bytes),
    /// The type of service for connections that set none. If the broker was given one, this comes
    /// just before the welcome of a client that asks for [`DEFAULT_TOS`].
    DefaultTos(u8),
    /// The reach of each port. For a client that names [`VERSIONS`], it comes before the welcome,
    /// and again whenever a port comes.
    Reach(Vec<(PortId, Reach)>),
}

/// An error, in a form that can cross the socket.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WireError {
    /// The [name](ErrorKind::name) of its kind.
    pub kind: String,
    /// The error's message.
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

/// A [`PortReport`] in a form that can cross the socket.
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
