//! All that the runtime asks of a host.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::task::Poll;
use std::time::{Duration, Instant};

use ibcm_cm_core::id::{
    Address, Arrival, Binding, FoundPaths, IdKey, PathQuery, Resolution, Sharing,
};
use ibcm_cm_core::{CommIds, Link, PortId, Transmit, Via};
use ibcm_datapath::Device;
use ibcm_mad::cm::{PortSpace, RejectReason};
use ibcm_mad::{CommId, Gid, Mtu, Path, Pkey};
use ibcm_mcast::Group;

use crate::{PortReport, Result};

/// Something that a host has for the runtime.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "most are the large one, and none is kept")]
pub enum Input {
    /// A CM MAD.
    Mad {
        /// The way that it came.
        via: Via,
        /// Its bytes, which may be anything.
        bytes: Vec<u8>,
        /// For a REQ or SIDR_REQ, where it has arrived, or why no listener could take it.
        arrival: Result<Arrival, RejectReason>,
    },
    /// The answer to a [`Host::resolve`] that was pending.
    Resolved(IdKey, Result<Resolution>),
    /// The answer to a [`Host::path`] that was pending.
    Path(IdKey, Result<FoundPaths>),
    /// The answer to a [`Host::join`] that was pending, or word that the group has moved.
    Group(IdKey, Address, Result<Group>),
}

/// What a host has for the runtime besides its [`Input`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum News {
    /// The peer of this connection has offered its queue pair to another process.
    Stale(CommId),
    /// The broker has restarted, and asks whether this has ended meanwhile.
    Recorded(CommIds),
    /// This port's device, of this name, has gone. A new one may get the same number.
    PortRemoved(PortId, String),
    /// A port has come.
    PortAdded(PortId),
    /// No interface has this address any more.
    AddressRemoved(IpAddr),
    /// The bond with this index has moved to another slave.
    Failover(u32),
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
pub struct DatagramTerms {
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

/// An ID's wish to join a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Joining {
    /// A multicast IP address or GID; a wildcard has the subnet administrator pick one.
    pub group: Address,
    /// The ID's port.
    pub port: PortId,
    /// Its own address there.
    pub local: Address,
    /// Its port space, which the group's GID depends on.
    pub space: PortSpace,
    /// Its partition and Q_Key.
    pub terms: DatagramTerms,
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

/// The ports of a host. Any thread may call, and only `receive`, `flush` and `datagram_terms` wait for the network.
pub trait Host: Send + Sync {
    /// Sets an address and port aside; port 0 picks a free one.
    fn bind(&self, address: Address, space: PortSpace, sharing: Sharing) -> Result<Binding>;

    /// The address of ours that a wildcard or loopback address stands for as a peer, or else `peer`.
    fn stand_in(&self, peer: Address) -> Address;

    /// Sees to it that requests for a binding arrive.
    fn listen(&self, binding: &Binding) -> Result<()>;

    /// Frees a binding.
    fn release(&self, binding: &Binding);

    /// Finds the port and GIDs for reaching `peer` from `bound`, which may be a wildcard, in
    /// the partition of those addresses unless `pkey` names one. A pending answer comes as an [`Input`] within `patience`.
    fn resolve(
        &self,
        id: IdKey,
        bound: Address,
        peer: Address,
        pkey: Option<Pkey>,
        patience: Duration,
    ) -> Result<Poll<Resolution>>;

    /// Finds a path, on the terms of [`resolve`](Self::resolve).
    fn path(&self, id: IdKey, query: &PathQuery, patience: Duration) -> Result<Poll<FoundPaths>>;

    /// The link along paths that were found elsewhere.
    fn link(&self, paths: &Paths) -> Result<Link>;

    /// Drops what is cached about a link on which nothing answers.
    fn doubt(&self, link: &Link);

    /// What the hosts file has for a name: its GID, and the IP addresses of that GID.
    fn look_up(&self, name: &str) -> Option<(Gid, Vec<IpAddr>)>;

    /// The device of a port, for making queue pairs.
    fn device(&self, port: PortId) -> Result<Device>;

    /// Sends a MAD, after those that went to the same peer before it. A failure counts as a loss.
    fn send(&self, transmit: Transmit);

    /// What it could not send, or has dropped.
    fn losses(&self) -> Losses;

    /// The terms for datagrams at a local address, in its partition unless `pkey` names one. In the
    /// IPoIB port space, the first call for a partition waits for the subnet administrator.
    fn datagram_terms(
        &self,
        port: PortId,
        local: Address,
        pkey: Option<Pkey>,
        space: PortSpace,
    ) -> Result<DatagramTerms>;

    /// An address of ours that `wildcard` covers, or else an InfiniBand port's GID.
    fn first_address(&self, wildcard: Address) -> Result<Address>;

    /// A port's entry for one of its GIDs.
    fn gid_index(&self, port: PortId, gid: Gid) -> Option<u8>;

    /// Joins a group, on the terms of [`resolve`](Self::resolve).
    fn join(&self, id: IdKey, joining: &Joining, patience: Duration) -> Result<Poll<Group>>;

    /// Leaves a group, or cancels the join.
    fn leave(&self, id: IdKey, group: Address);

    /// Ends its subscriptions and memberships, and waits, at most until `deadline`, for the MADs that are ready to go to have gone.
    fn flush(&self, deadline: Instant);

    /// Waits for input, a [`wake`](Self::wake) or the deadline. One thread calls it.
    /// Returns whether more input may be waiting.
    fn receive(&self, deadline: Option<Instant>, into: &mut Vec<Input>) -> io::Result<bool>;

    /// Makes `receive` return.
    fn wake(&self);

    /// Describes each port as it is now, and tries whether its CM class can be had.
    fn survey(&self) -> Vec<PortReport>;

    /// Each port's number and name.
    fn port_names(&self) -> Vec<(PortId, String)> {
        (0..).map(PortId).zip(self.survey().into_iter().map(|port| port.name)).collect()
    }

    /// The index of the network interface that has one of our addresses.
    fn interface_with(&self, _address: SocketAddr) -> Option<u32> {
        None
    }

    /// Takes the news that [`receive`](Self::receive) has gathered.
    fn take_news(&self) -> Vec<News> {
        Vec::new()
    }

    /// Hears that a connection or request is over.
    fn forget(&self, _names: CommIds) {}
}
