//! All that the runtime asks of a host.

use std::io;
use std::net::IpAddr;
use std::task::Poll;
use std::time::{Duration, Instant};

use ibcm_cm_core::{Link, PortId, Transmit, Via};
use ibcm_cm_id::{Address, Arrival, Binding, FoundPaths, IdKey, PathQuery, Resolution};
use ibcm_datapath::Device;
use ibcm_mad::cm::{PortSpace, RejectReason};
use ibcm_mad::{Gid, Path, Pkey};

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
        /// For a REQ, where it has arrived, or why no listener could take it.
        arrival: Result<Arrival, RejectReason>,
    },
    /// The answer to a [`Host::resolve`] that was pending.
    Resolved(IdKey, Result<Resolution>),
    /// The answer to a [`Host::path`] that was pending.
    Path(IdKey, Result<FoundPaths>),
}

/// Up to three paths that serve together, as a connection's primary or its alternate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

/// The ports of a host. Any thread may call, and only `receive` and `flush` wait for the network.
pub trait Host: Send + Sync {
    /// Sets an address and port aside; port 0 picks a free one.
    fn bind(&self, address: Address, space: PortSpace) -> Result<Binding>;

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

    /// How many MADs could not be sent.
    fn unsent(&self) -> u64;

    /// Ends its subscriptions, and waits, at most until `deadline`, for the MADs that are ready to go to have gone.
    fn flush(&self, deadline: Instant);

    /// Waits for input, a [`wake`](Self::wake) or the deadline. One thread calls it.
    /// Returns whether more input may be waiting.
    fn receive(&self, deadline: Option<Instant>, into: &mut Vec<Input>) -> io::Result<bool>;

    /// Makes `receive` return.
    fn wake(&self);

    /// Describes each port as it is now, and tries whether its CM class can be had.
    fn survey(&self) -> Vec<PortReport>;
}
