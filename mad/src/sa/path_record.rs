//! PathRecord, which asks the SA for the paths between two ports and carries its answer. Resolving
//! a route on InfiniBand needs one. Linux's layout is `path_rec_table`.

use zerocopy::big_endian::{U16, U64};

use super::Selector;
use super::fields::FLOW_LABEL;
use super::record::Record;
use crate::bits::{U24, join, split};
use crate::{Gid, Lid, Mtu, Path, Pkey, ServiceId, Timeout};

bitflags::bitflags! {
    /// The fields of a [`PathRecord`] that a query names.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct PathMask: u64 {
        /// Both halves of the service ID.
        const SERVICE_ID = 0b11;
        /// The receiver's GID.
        const DESTINATION = 1 << 2;
        /// The sender's GID.
        const SOURCE = 1 << 3;
        /// The receiver's LID.
        const DESTINATION_LID = 1 << 4;
        /// The sender's LID.
        const SOURCE_LID = 1 << 5;
        /// The flow label.
        const FLOW_LABEL = 1 << 8;
        /// The hop limit.
        const HOP_LIMIT = 1 << 9;
        /// The traffic class.
        const TRAFFIC_CLASS = 1 << 10;
        /// Whether it must work both ways.
        const REVERSIBLE = 1 << 11;
        /// The most paths to return.
        const PATH_COUNT = 1 << 12;
        /// The partition.
        const PKEY = 1 << 13;
        /// The QoS class.
        const QOS_CLASS = 1 << 14;
        /// The service level.
        const SERVICE_LEVEL = 1 << 15;
        /// The MTU and its selector.
        const MTU = 0b11 << 16;
        /// The rate and its selector.
        const RATE = 0b11 << 18;
        /// The packet lifetime and its selector.
        const PACKET_LIFETIME = 0b11 << 20;
        /// The preference.
        const PREFERENCE = 1 << 22;
    }
}

/// A path, and what else the SA says or is asked about it. The default is all zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct PathRecord {
    /// The path.
    pub path: Path,
    /// The service that it is for. OpenSM does not echo it.
    pub service_id: ServiceId,
    /// Whether it also works from the other end.
    pub reversible: bool,
    /// The QoS class, 12 bits.
    pub qos_class: u16,
    /// Its rank among the paths of one answer; 0 is the best.
    pub preference: u8,
    /// In a query, the most paths to return, up to 127.
    pub path_count: u8,
    /// How the MTU is meant.
    pub mtu_selector: Selector,
    /// How the rate is meant.
    pub rate_selector: Selector,
    /// How the packet lifetime is meant.
    pub lifetime_selector: Selector,
}

impl PathRecord {
    /// Reads the 64 bytes that it is on the wire.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        zerocopy::FromBytes::read_from_bytes(bytes).ok().map(|wire| Self::parse(&wire))
    }
}

layout! {
    pub(super) struct PathLayout {
        service_id: U64,
        destination: [u8; 16],
        source: [u8; 16],
        destination_lid: U16,
        source_lid: U16,
        flow_label: U24,
        hop_limit: u8,
        traffic_class: u8,
        reversible_count: u8,
        pkey: U16,
        qos_level: U16,
        mtu: u8,
        rate: u8,
        lifetime: u8,
        preference: u8,
        reserved: [u8; 6],
    }
}

impl Default for PathRecord {
    fn default() -> Self {
        Self::parse(&zerocopy::FromZeros::new_zeroed())
    }
}

impl From<Path> for PathRecord {
    /// The record that an SA would give for a reversible path.
    fn from(path: Path) -> Self {
        Self {
            path,
            reversible: true,
            mtu_selector: Selector::Exactly,
            rate_selector: Selector::Exactly,
            lifetime_selector: Selector::Exactly,
            ..Self::default()
        }
    }
}

impl Record for PathRecord {
    type Layout = PathLayout;

    fn parse(wire: &PathLayout) -> Self {
        let [reversible, path_count] = split(wire.reversible_count, [1, 7]);
        let (mtu_selector, mtu) = Selector::split(wire.mtu);
        let (rate_selector, rate) = Selector::split(wire.rate);
        let (lifetime_selector, lifetime) = Selector::split(wire.lifetime);
        let path = Path {
            source: Gid(wire.source),
            destination: Gid(wire.destination),
            source_lid: Lid(wire.source_lid.get()),
            destination_lid: Lid(wire.destination_lid.get()),
            pkey: Pkey(wire.pkey.get()),
            flow_label: wire.flow_label.get() & FLOW_LABEL,
            hop_limit: wire.hop_limit,
            traffic_class: wire.traffic_class,
            service_level: (wire.qos_level.get() & 0xf) as u8,
            mtu: Mtu::from(mtu),
            rate,
            packet_lifetime: Timeout::from_exponent(lifetime),
        };
        Self {
            path,
            service_id: ServiceId(wire.service_id.get()),
            reversible: reversible != 0,
            qos_class: wire.qos_level.get() >> 4,
            preference: wire.preference,
            path_count,
            mtu_selector,
            rate_selector,
            lifetime_selector,
        }
    }

    fn encode(&self) -> PathLayout {
        let path = &self.path;
        PathLayout {
            service_id: self.service_id.0.into(),
            destination: path.destination.0,
            source: path.source.0,
            destination_lid: path.destination_lid.0.into(),
            source_lid: path.source_lid.0.into(),
            flow_label: (path.flow_label & FLOW_LABEL).into(),
            hop_limit: path.hop_limit,
            traffic_class: path.traffic_class,
            reversible_count: join([self.reversible.into(), self.path_count], [1, 7]),
            pkey: path.pkey.0.into(),
            qos_level: (self.qos_class << 4 | u16::from(path.service_level & 0xf)).into(),
            mtu: self.mtu_selector.join(path.mtu.into()),
            rate: self.rate_selector.join(path.rate),
            lifetime: self.lifetime_selector.join(path.packet_lifetime.exponent()),
            preference: self.preference,
            reserved: [0; 6],
        }
    }
}
