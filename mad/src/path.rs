//! Paths between ports, and the address that a port needs to send along one.
//!
//! A `Path` comes from the SA, from a REQ or from the IP route. An `AddressVector` is the
//! counterpart of `ibv_ah_attr`.

use crate::{Gid, Lid, Mtu, Pkey, Timeout};

/// A way from one port to another, with the fields of the SA's PathRecord.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Path {
    /// The sender's GID.
    pub source: Gid,
    /// The receiver's GID.
    pub destination: Gid,
    /// The sender's LID; it has no meaning on RoCE.
    pub source_lid: Lid,
    /// The receiver's LID; it has no meaning on RoCE.
    pub destination_lid: Lid,
    /// The partition.
    pub pkey: Pkey,
    /// 20 bits that switches hash to choose among equal routes.
    pub flow_label: u32,
    /// 0 within an InfiniBand subnet; otherwise packets carry a global route header.
    pub hop_limit: u8,
    /// On RoCE v2, the IP type of service.
    pub traffic_class: u8,
    /// The service level, 0 to 15.
    pub service_level: u8,
    /// The largest payload of a packet.
    pub mtu: Mtu,
    /// The code of the highest rate; 0 means the port's own.
    pub rate: u8,
    /// The longest time that a packet spends on the way.
    pub packet_lifetime: Timeout,
}

impl Path {
    /// The same path, from the other end.
    pub fn reversed(&self) -> Self {
        Self {
            source: self.destination,
            destination: self.source,
            source_lid: self.destination_lid,
            destination_lid: self.source_lid,
            ..*self
        }
    }
}

/// The other end of a packet as a port sees it: where to send, or where a packet came from.
/// The address of a received packet serves to answer it.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize,
)]
pub struct AddressVector {
    /// The other port's LID.
    pub lid: Lid,
    /// The service level.
    pub service_level: u8,
    /// Which of our LIDs is used, where the port has several.
    pub path_bits: u8,
    /// The code of the highest rate; 0 means the port's own.
    pub rate: u8,
    /// Present on RoCE, and on InfiniBand across subnets.
    pub global: Option<GlobalRoute>,
}

/// What goes into a global route header, or on RoCE v2 into the IP header.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize,
)]
pub struct GlobalRoute {
    /// The other port's GID.
    pub gid: Gid,
    /// Our entry in the port's GID table. On RoCE it picks the address, version and VLAN.
    pub gid_index: u8,
    /// The hop limit, or TTL.
    pub hop_limit: u8,
    /// The traffic class, or type of service.
    pub traffic_class: u8,
    /// The flow label, 20 bits.
    pub flow_label: u32,
}
