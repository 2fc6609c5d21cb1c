//! Notice, in which the SA reports a trap, and InformInfo, which subscribes to traps. The client
//! uses them to drop outdated paths. OpenSM's layouts are `ib_mad_notice_attr_t` and
//! `ib_inform_info_t`.

use zerocopy::FromZeros;
use zerocopy::big_endian::U16;

use super::record::Record;
use crate::bits::{U24, join, split};
use crate::{Gid, Lid, Qpn, Timeout};

wire_enum! {
    /// What a generic notice is about.
    Trap(u16) {
        PortUp = 64 => "a port came into service",
        PortDown = 65 => "a port went out of service",
        GroupCreated = 66 => "a multicast group was created",
        GroupDeleted = 67 => "a multicast group was deleted",
    }
}

/// Where the traps of [`Trap`] have their GID.
const GID_IN_DETAILS: std::ops::Range<usize> = 6..22;

/// An event in the subnet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Notice {
    /// Whether the specification defines it, and not a vendor.
    pub generic: bool,
    /// Its severity or sort; 3 is subnet management.
    pub kind: u8,
    /// The sort of node that raised it, or the vendor; 4 is a class manager.
    pub producer: u32,
    /// What happened, if it is generic.
    pub trap: Trap,
    /// The LID of the port that raised it.
    pub issuer_lid: Lid,
    /// A toggle bit and a count, for queues of notices.
    pub toggle_and_count: u16,
    /// These depend on the trap; see [`gid`](Self::gid).
    pub details: [u8; 54],
    /// The GID of the port that raised it.
    pub issuer_gid: Gid,
}

impl Notice {
    /// The notice that a subnet manager gives about a port or group.
    pub fn about(trap: Trap, gid: Gid) -> Self {
        let blank = Self::parse(&FromZeros::new_zeroed());
        let mut notice = Self { generic: true, kind: 3, producer: 4, trap, ..blank };
        notice.details[GID_IN_DETAILS].copy_from_slice(&gid.0);
        notice
    }

    /// The port or group that it is about, if the trap is a known one.
    pub fn gid(&self) -> Option<Gid> {
        let known = self.generic && !matches!(self.trap, Trap::Unknown(_));
        self.details[GID_IN_DETAILS].try_into().ok().filter(|_| known).map(Gid)
    }
}

layout! {
    pub(super) struct NoticeLayout {
        generic_kind: u8,
        producer: U24,
        trap: U16,
        issuer_lid: U16,
        toggle_and_count: U16,
        details: [u8; 54],
        issuer_gid: [u8; 16],
    }
}

impl Record for Notice {
    type Layout = NoticeLayout;

    fn parse(wire: &NoticeLayout) -> Self {
        let [generic, kind] = split(wire.generic_kind, [1, 7]);
        Self {
            generic: generic != 0,
            kind,
            producer: wire.producer.get(),
            trap: wire.trap.get().into(),
            issuer_lid: Lid(wire.issuer_lid.get()),
            toggle_and_count: wire.toggle_and_count.get(),
            details: wire.details,
            issuer_gid: Gid(wire.issuer_gid),
        }
    }

    fn encode(&self) -> NoticeLayout {
        NoticeLayout {
            generic_kind: join([self.generic.into(), self.kind], [1, 7]),
            producer: self.producer.into(),
            trap: u16::from(self.trap).into(),
            issuer_lid: self.issuer_lid.0.into(),
            toggle_and_count: self.toggle_and_count.into(),
            details: self.details,
            issuer_gid: self.issuer_gid.0,
        }
    }
}

/// A subscription to notices, or its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InformInfo {
    /// The one port of interest, or zeros to go by LID.
    pub gid: Gid,
    /// The first LID of interest; [`Lid::PERMISSIVE`] means all.
    pub first_lid: Lid,
    /// The last LID of interest.
    pub last_lid: Lid,
    /// Whether the trap is a generic one.
    pub generic: bool,
    /// False ends the subscription, whose other fields must be repeated.
    pub subscribe: bool,
    /// The [`Notice::kind`] of interest; all ones mean any.
    pub kind: u16,
    /// The trap of interest.
    pub trap: Trap,
    /// The queue pair that takes the Reports.
    pub qpn: Qpn,
    /// How long the subscriber may take to answer one.
    pub response_time: Timeout,
    /// The [`Notice::producer`] of interest; all 24 ones mean any.
    pub producer: u32,
}

impl InformInfo {
    /// Starts or ends QP1's subscription to one generic trap, whichever port it is about.
    pub fn for_trap(trap: Trap, subscribe: bool) -> Self {
        Self {
            gid: Gid::default(),
            first_lid: Lid::PERMISSIVE,
            last_lid: Lid(0),
            generic: true,
            subscribe,
            kind: 0xffff,
            trap,
            qpn: Qpn::GENERAL_SERVICES,
            response_time: Timeout::from_exponent(18),
            producer: 0x00ff_ffff,
        }
    }
}

layout! {
    pub(super) struct InformLayout {
        gid: [u8; 16],
        first_lid: U16,
        last_lid: U16,
        reserved: U16,
        generic: u8,
        subscribe: u8,
        kind: U16,
        trap: U16,
        qpn: U24,
        response_time: u8,
        reserved_2: u8,
        producer: U24,
    }
}

impl Record for InformInfo {
    type Layout = InformLayout;

    fn parse(wire: &InformLayout) -> Self {
        Self {
            gid: Gid(wire.gid),
            first_lid: Lid(wire.first_lid.get()),
            last_lid: Lid(wire.last_lid.get()),
            generic: wire.generic != 0,
            subscribe: wire.subscribe != 0,
            kind: wire.kind.get(),
            trap: wire.trap.get().into(),
            qpn: Qpn(wire.qpn.get()),
            response_time: Timeout::from_exponent(wire.response_time & 0x1f),
            producer: wire.producer.get(),
        }
    }

    fn encode(&self) -> InformLayout {
        InformLayout {
            gid: self.gid.0,
            first_lid: self.first_lid.0.into(),
            last_lid: self.last_lid.0.into(),
            generic: self.generic.into(),
            subscribe: self.subscribe.into(),
            kind: self.kind.into(),
            trap: u16::from(self.trap).into(),
            qpn: self.qpn.0.into(),
            response_time: self.response_time.exponent(),
            producer: self.producer.into(),
            ..FromZeros::new_zeroed()
        }
    }
}
