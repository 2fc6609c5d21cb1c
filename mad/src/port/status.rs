//! What a port says about itself through `PortTables`: its state, link layer, LIDs and GIDs. All of
//! it can change while we run.

use crate::{Gid, Guid, Lid, Mtu};

wire_enum! {
    /// The logical state of a port.
    PortState(u8) {
        Down = 1 => "down",
        Init = 2 => "init",
        Armed = 3 => "armed",
        Active = 4 => "active",
    }
}

/// What a port is plugged into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum LinkLayer {
    /// An InfiniBand subnet.
    InfiniBand,
    /// Ethernet, which means RoCE.
    Ethernet,
}

/// The protocol that a GID is used with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum GidKind {
    /// Native InfiniBand.
    InfiniBand,
    /// RoCE v1, which cannot be routed.
    RoceV1,
    /// RoCE v2, over UDP.
    RoceV2,
}

impl std::fmt::Display for LinkLayer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::InfiniBand => "InfiniBand",
            Self::Ethernet => "Ethernet",
        })
    }
}

impl std::fmt::Display for GidKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::InfiniBand => "InfiniBand",
            Self::RoceV1 => "RoCE v1",
            Self::RoceV2 => "RoCE v2",
        })
    }
}

/// One entry of a port's GID table.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct GidEntry {
    /// Its place in the table.
    pub index: u8,
    /// The address.
    pub gid: Gid,
    /// The protocol.
    pub kind: GidKind,
    /// On RoCE, the network interface that has the address; a VLAN is an interface of its own.
    pub interface: Option<String>,
}

/// A port's condition at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct PortStatus {
    /// Only an active port carries traffic.
    pub state: PortState,
    /// What it is plugged into.
    pub link_layer: LinkLayer,
    /// The GUID of the device, which CM messages carry; not the port's own.
    pub node_guid: Guid,
    /// The largest payload that the link carries now; unknown if the port does not say.
    pub mtu: Mtu,
    /// Its first LID; 0 on RoCE.
    pub lid: Lid,
    /// It has 2ⁿ LIDs.
    pub lid_mask_bits: u8,
    /// Where the subnet manager is; 0 if there is none.
    pub sm_lid: Lid,
    /// The service level on which to reach the subnet manager.
    pub sm_service_level: u8,
}
