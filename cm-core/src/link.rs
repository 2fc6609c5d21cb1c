//! Where a connection runs: our port, and the ways to the peer for MADs and for data.

use ibcm_mad::port::MadAddress;
use ibcm_mad::{AddressVector, Gid, Guid, Lid, Path, Timeout};

/// The host's number for one of its ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortId(pub u16);

/// What a handshake says about our port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LocalPort {
    /// Which port it is on this host.
    pub id: PortId,
    /// Its number on its device.
    pub number: u8,
    /// Its device's GUID.
    pub node_guid: Guid,
    /// The longest that its device takes to send an ACK.
    pub ack_delay: Timeout,
}

/// The way of a MAD: our port and the peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Via {
    /// Ours.
    pub port: PortId,
    /// The peer's.
    pub peer: MadAddress,
}

/// The part of a [`Via`] that says who the peer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Origin {
    Global(PortId, Gid),
    Subnet(PortId, Lid),
}

impl Via {
    pub(crate) fn origin(&self) -> Origin {
        match self.peer.vector.global {
            Some(route) => Origin::Global(self.port, route.gid),
            None => Origin::Subnet(self.port, self.peer.vector.lid),
        }
    }
}

/// Everything about a connection that comes from the network and not from the handshake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Link {
    /// Our port.
    pub port: LocalPort,
    /// The path of our data, from us to the peer.
    pub path: Path,
    /// That path, as our queue pair needs it.
    pub data: AddressVector,
    /// Our entry for the path's partition.
    pub pkey_index: u16,
    /// Where our MADs go.
    pub mads: MadAddress,
}

impl Link {
    pub(crate) fn via(&self) -> Via {
        Via { port: self.port.id, peer: self.mads }
    }
}
