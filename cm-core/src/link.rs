//! Where a connection runs: our port, and the paths to the peer for MADs and for data.
//!
//! The host makes a `Link` from its routes, from the SA's answer or from a REQ. This module turns
//! it into the path fields of a REQ or LAP, and decides whether a MAD comes from the link's peer.

use ibcm_mad::agent::{Origin, PortId, Via};
use ibcm_mad::cm::RequestedPath;
use ibcm_mad::port::MadAddress;
use ibcm_mad::{AddressVector, Guid, Lid, Mtu, Path, Timeout};

/// What a handshake says about our port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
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

/// The longest ACK timeout that a peer can ask of us, 4.3 s. A longer one would hide its death.
pub(crate) const MAX_ASKED_ACK_TIMEOUT: Timeout = Timeout::from_exponent(20);

/// The ACK timeout on a path that we have chosen, given the ACK delay in the peer's REP (Linux:
/// `cm_rep_handler`). Unlike on Linux, that delay cannot raise it above `MAX_ASKED_ACK_TIMEOUT`.
pub(crate) fn ack_timeout(peers_delay: Timeout, path: &Path) -> Timeout {
    let for_delay = |delay| Timeout::for_ack(delay, path.packet_lifetime);
    for_delay(peers_delay).min(for_delay(Timeout::default()).max(MAX_ASKED_ACK_TIMEOUT))
}

/// Twice the path's packet lifetime.
pub(crate) fn round_trip(path: &Path) -> Timeout {
    Timeout::from_exponent(path.packet_lifetime.exponent() + 1)
}

/// Everything about a connection that comes from the network and not from the handshake.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Link {
    /// Our port.
    pub port: LocalPort,
    /// The path of our data, from us to the peer.
    pub path: Path,
    /// The path of the peer's data, from it to us, where that is not `path` reversed. It is what
    /// a REQ or LAP describes.
    pub reverse: Option<Path>,
    /// `path`, as our queue pair needs it.
    pub data: AddressVector,
    /// Our entry for the path's partition.
    pub pkey_index: u16,
    /// Where our MADs go. On RoCE its LID is 0.
    pub mads: MadAddress,
}

impl Link {
    #[cfg(test)]
    pub(crate) fn via(&self) -> Via {
        Via { port: self.port.id, peer: self.mads }
    }

    pub(crate) fn smallest_mtu(&self) -> Mtu {
        self.reverse.map_or(self.path.mtu, |reverse| reverse.mtu.min(self.path.mtu))
    }

    /// Within an InfiniBand subnet a port is known by its LID, with or without a GRH. Beyond it the
    /// LID is a router's, and on RoCE it means nothing.
    #[inline]
    fn origin_of(&self, vector: &AddressVector) -> Origin {
        let Path { source, destination, source_lid, hop_limit, .. } = self.path;
        let infiniband = source_lid != Lid(0) && vector.lid != Lid(0);
        let same_subnet = hop_limit <= 1 || source.0[..8] == destination.0[..8];
        match vector.global {
            Some(route) if !(infiniband && same_subnet) => Origin::Global(self.port.id, route.gid),
            _ => Origin::Subnet(self.port.id, vector.lid),
        }
    }

    /// Who the peer is.
    #[inline]
    pub fn origin(&self) -> Origin {
        self.origin_of(&self.mads.vector)
    }

    /// Whether a MAD came by the path of our MADs, of our data or of the peer's data.
    pub(crate) fn is_from_peer(&self, via: &Via) -> bool {
        let comes_from = |origin| via.comes_from(origin);
        comes_from(self.origin())
            || comes_from(self.origin_of(&self.data))
            || self.reverse.is_some_and(|reverse| {
                comes_from(match self.origin() {
                    Origin::Global(port, _) => Origin::Global(port, reverse.source),
                    Origin::Subnet(port, _) => Origin::Subnet(port, reverse.source_lid),
                })
            })
    }

    /// The path of the peer's data, as a REQ puts it. A path that leaves the subnet has permissive
    /// LIDs (Linux: `cm_format_req`).
    pub(crate) fn for_req(&self) -> RequestedPath {
        let path = self.reverse.map_or(self.path, |reverse| reverse.reversed());
        let subnet_local = path.hop_limit <= 1;
        let lid = |lid| if subnet_local { lid } else { Lid::PERMISSIVE };
        RequestedPath {
            local_lid: lid(path.source_lid),
            remote_lid: lid(path.destination_lid),
            local_gid: path.source,
            remote_gid: path.destination,
            flow_label: path.flow_label,
            rate: path.rate,
            traffic_class: path.traffic_class,
            hop_limit: path.hop_limit,
            service_level: path.service_level,
            subnet_local,
            ack_timeout: Timeout::for_ack(self.port.ack_delay, path.packet_lifetime),
        }
    }

    /// The path as a REQ or LAP puts an alternate. LID 0, as on RoCE, is sent as the permissive
    /// LID, since it would mean that there is no alternate (Linux: `cm_req_has_alt_path`).
    pub(crate) fn for_alternate(&self) -> RequestedPath {
        let mut path = self.for_req();
        if path.local_lid == Lid(0) {
            (path.local_lid, path.remote_lid) = (Lid::PERMISSIVE, Lid::PERMISSIVE);
        }
        path
    }
}

/// A [`Link`] without its reverse path. Few connections have one, so it is kept in `ExtraPaths`.
#[derive(Clone, Copy)]
pub(crate) struct ForwardLink {
    pub port: LocalPort,
    pub path: Path,
    pub data: AddressVector,
    pub pkey_index: u16,
    pub mads: MadAddress,
    /// Whether [`Link::origin`] is a GID and not a LID. It is cached, as every message needs it.
    is_known_by_gid: bool,
}

impl From<Link> for ForwardLink {
    #[inline]
    fn from(link: Link) -> Self {
        let is_known_by_gid = matches!(link.origin(), Origin::Global(..));
        let Link { port, path, reverse: _, data, pkey_index, mads } = link;
        Self { port, path, data, pkey_index, mads, is_known_by_gid }
    }
}

impl ForwardLink {
    pub fn with_reverse(self, reverse: Option<Path>) -> Link {
        let Self { port, path, data, pkey_index, mads, .. } = self;
        Link { port, path, reverse, data, pkey_index, mads }
    }

    #[inline]
    pub fn via(&self) -> Via {
        Via { port: self.port.id, peer: self.mads }
    }

    #[inline]
    pub fn origin(&self) -> Origin {
        match &self.mads.vector.global {
            Some(route) if self.is_known_by_gid => Origin::Global(self.port.id, route.gid),
            _ => Origin::Subnet(self.port.id, self.mads.vector.lid),
        }
    }
}
