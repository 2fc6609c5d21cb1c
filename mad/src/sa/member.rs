//! MCMemberRecord, with which a port looks up, joins and leaves a multicast group. The crate
//! `ibcm_mcast` fills it in. Linux's layout is `mcmember_rec_table`.

use zerocopy::big_endian::{U16, U32};

use super::Selector;
use super::fields::FLOW_LABEL;
use super::record::Record;
use crate::bits::{U24, join, split};
use crate::{Gid, Lid, Mtu, Pkey, Timeout};

bitflags::bitflags! {
    /// The fields of a [`MemberRecord`] that a request names.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct MemberMask: u64 {
        /// The group's GID.
        const GROUP = 1 << 0;
        /// The member's GID.
        const PORT = 1 << 1;
        /// The Q_Key.
        const QKEY = 1 << 2;
        /// The group's LID.
        const LID = 1 << 3;
        /// The MTU and its selector.
        const MTU = 0b11 << 4;
        /// The traffic class.
        const TRAFFIC_CLASS = 1 << 6;
        /// The partition.
        const PKEY = 1 << 7;
        /// The rate and its selector.
        const RATE = 0b11 << 8;
        /// The packet lifetime and its selector.
        const PACKET_LIFETIME = 0b11 << 10;
        /// The service level.
        const SERVICE_LEVEL = 1 << 12;
        /// The flow label.
        const FLOW_LABEL = 1 << 13;
        /// The hop limit.
        const HOP_LIMIT = 1 << 14;
        /// The scope.
        const SCOPE = 1 << 15;
        /// The kinds of membership.
        const JOIN_STATE = 1 << 16;
        /// Whether another port asked.
        const PROXY = 1 << 17;
    }

    /// The ways in which a port belongs to a group.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct JoinState: u8 {
        /// It sends and receives, and keeps the group alive.
        const FULL = 1;
        /// It sends and receives while the group lasts.
        const NON_MEMBER = 2;
        /// It sends while the group lasts.
        const SEND_ONLY_NON_MEMBER = 4;
        /// It sends, and keeps the group alive.
        const SEND_ONLY_FULL = 8;
    }
}

/// A multicast group, and one port's part in it. The default is all zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MemberRecord {
    /// The MGID. A join with zeros lets the SA choose.
    pub group: Gid,
    /// The member's GID.
    pub port: Gid,
    /// The Q_Key of the group's datagrams.
    pub qkey: u32,
    /// The MLID.
    pub lid: Lid,
    /// How the MTU is meant.
    pub mtu_selector: Selector,
    /// The largest payload of a packet.
    pub mtu: Mtu,
    /// The traffic class.
    pub traffic_class: u8,
    /// The partition.
    pub pkey: Pkey,
    /// How the rate is meant.
    pub rate_selector: Selector,
    /// The code of the rate.
    pub rate: u8,
    /// How the packet lifetime is meant.
    pub lifetime_selector: Selector,
    /// The longest time that a packet spends on the way.
    pub packet_lifetime: Timeout,
    /// The service level.
    pub service_level: u8,
    /// The flow label, 20 bits.
    pub flow_label: u32,
    /// The hop limit.
    pub hop_limit: u8,
    /// How far the group reaches, as in its MGID.
    pub scope: u8,
    /// The kinds of membership.
    pub join_state: JoinState,
    /// Whether another port joined on the member's behalf.
    pub proxy: bool,
}

layout! {
    pub(super) struct MemberLayout {
        group: [u8; 16],
        port: [u8; 16],
        qkey: U32,
        lid: U16,
        mtu: u8,
        traffic_class: u8,
        pkey: U16,
        rate: u8,
        lifetime: u8,
        level_flow: U24,
        hop_limit: u8,
        scope_state: u8,
        proxy: u8,
        reserved: U16,
    }
}

impl Default for MemberRecord {
    fn default() -> Self {
        Self::parse(&zerocopy::FromZeros::new_zeroed())
    }
}

impl Record for MemberRecord {
    type Layout = MemberLayout;

    fn parse(wire: &MemberLayout) -> Self {
        let (mtu_selector, mtu) = Selector::split(wire.mtu);
        let (rate_selector, rate) = Selector::split(wire.rate);
        let (lifetime_selector, lifetime) = Selector::split(wire.lifetime);
        let [scope, join_state] = split(wire.scope_state, [4, 4]);
        Self {
            group: Gid(wire.group),
            port: Gid(wire.port),
            qkey: wire.qkey.get(),
            lid: Lid(wire.lid.get()),
            mtu_selector,
            mtu: mtu.into(),
            traffic_class: wire.traffic_class,
            pkey: Pkey(wire.pkey.get()),
            rate_selector,
            rate,
            lifetime_selector,
            packet_lifetime: Timeout::from_exponent(lifetime),
            service_level: (wire.level_flow.get() >> 20) as u8,
            flow_label: wire.level_flow.get() & FLOW_LABEL,
            hop_limit: wire.hop_limit,
            scope,
            join_state: JoinState::from_bits_retain(join_state),
            proxy: wire.proxy >> 7 != 0,
        }
    }

    fn encode(&self) -> MemberLayout {
        MemberLayout {
            group: self.group.0,
            port: self.port.0,
            qkey: self.qkey.into(),
            lid: self.lid.0.into(),
            mtu: self.mtu_selector.join(self.mtu.into()),
            traffic_class: self.traffic_class,
            pkey: self.pkey.0.into(),
            rate: self.rate_selector.join(self.rate),
            lifetime: self.lifetime_selector.join(self.packet_lifetime.exponent()),
            level_flow: (u32::from(self.service_level) << 20 | self.flow_label & FLOW_LABEL).into(),
            hop_limit: self.hop_limit,
            scope_state: join([self.scope, self.join_state.bits()], [4, 4]),
            proxy: u8::from(self.proxy) << 7,
            reserved: U16::ZERO,
        }
    }
}
