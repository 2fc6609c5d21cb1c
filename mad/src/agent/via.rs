//! The two ports between which a MAD travels, and who its sender is.
//!
//! The state machines get a `Via` with each MAD, and compare its `Origin` with their peer's, so
//! that they can drop a third host's messages.

use crate::cm::CmMad;
use crate::port::MadAddress;
use crate::{AddressVector, Gid, Lid};

/// The host's number for one of its ports.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
pub struct PortId(pub u16);

/// The way of a MAD: our port and the peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Via {
    /// Our port.
    pub port: PortId,
    /// The peer's port.
    pub peer: MadAddress,
}

/// The part of a [`Via`] that says who the peer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Origin {
    /// Known by its GID.
    Global(PortId, Gid),
    /// Known by its LID.
    Subnet(PortId, Lid),
}

impl Via {
    /// Who the peer is, where there is no link to ask: its GID if packets carry one, else its LID.
    #[inline]
    pub fn origin(&self) -> Origin {
        let AddressVector { lid, global, .. } = self.peer.vector;
        global.map_or(Origin::Subnet(self.port, lid), |route| Origin::Global(self.port, route.gid))
    }

    /// Whether a MAD that came by `answer` is from the peer that this leads to.
    pub fn is_same_peer(&self, answer: &Via) -> bool {
        let AddressVector { lid, global, .. } = self.peer.vector;
        // Within an InfiniBand subnet, the peer may leave out the GRH that we sent.
        let by_lid = lid != Lid(0) && global.is_none_or(|route| route.hop_limit <= 1);
        let peer = if by_lid { Origin::Subnet(self.port, lid) } else { self.origin() };
        answer.comes_from(peer)
    }

    /// Who may have sent a MAD. Only a link knows whether its GID or its LID is what counts.
    pub fn origins(&self) -> impl Iterator<Item = Origin> + use<> {
        let AddressVector { lid, global, .. } = self.peer.vector;
        let by_gid = global.map(|route| Origin::Global(self.port, route.gid));
        by_gid.into_iter().chain([Origin::Subnet(self.port, lid)])
    }

    /// Calls `look_up` with the sender's GID and then its LID, until one is found. A MAD with a GRH
    /// and LID 0 came over RoCE, so only its GID is tried.
    #[inline]
    pub fn find_origin<T>(&self, look_up: impl Fn(Origin) -> Option<T>) -> Option<T> {
        let AddressVector { lid, global, .. } = self.peer.vector;
        look_up(self.origin()).or_else(|| {
            (global.is_some() && lid != Lid(0)).then(|| look_up(Origin::Subnet(self.port, lid)))?
        })
    }

    /// Whether a MAD that came this way is from `origin`.
    #[inline]
    pub fn comes_from(&self, origin: Origin) -> bool {
        let AddressVector { lid, global, .. } = &self.peer.vector;
        match origin {
            Origin::Global(port, gid) => {
                port == self.port && global.is_some_and(|route| route.gid == gid)
            }
            Origin::Subnet(port, wanted) => port == self.port && wanted == *lid,
        }
    }
}

/// A MAD to send.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transmit {
    /// The port to send from, and the port to send to.
    pub via: Via,
    /// The MAD.
    pub mad: CmMad,
}
