//! ClassPortInfo, in which the SA lists its capabilities or redirects a request. The client reads
//! it to learn whether the SA has QoS. Linux's layout is `ib_classport_info_rec_table`.

use zerocopy::FromZeros;
use zerocopy::big_endian::{U16, U32};

use super::fields::FLOW_LABEL;
use super::record::Record;
use crate::bits::U24;
use crate::{Gid, Lid, Pkey, Qpn, Timeout};

/// What an SA says about itself. The default is all zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClassPortInfo {
    /// The MAD format that it speaks.
    pub base_version: u8,
    /// The class version that it speaks.
    pub class_version: u8,
    /// Its first 16 capability bits.
    pub capabilities: u16,
    /// Its other 27 capability bits, such as [`QOS`](Self::QOS).
    pub capabilities_2: u32,
    /// How long it may take to answer.
    pub response_time: Timeout,
    /// In a response that redirects, where to ask.
    pub redirect: Redirection,
}

impl ClassPortInfo {
    /// It chooses paths by QoS class and service ID.
    pub const QOS: u32 = 1 << 1;
    /// It knows [`JoinState::SEND_ONLY_FULL`](super::JoinState::SEND_ONLY_FULL).
    pub const SEND_ONLY_FULL_MEMBERS: u32 = 1 << 12;
}

/// Another place at which the SA is served.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Redirection {
    /// Its GID, or zeros where the LID is enough.
    pub gid: Gid,
    /// The traffic class.
    pub traffic_class: u8,
    /// The service level.
    pub service_level: u8,
    /// The flow label, 20 bits.
    pub flow_label: u32,
    /// Its LID, or 0.
    pub lid: Lid,
    /// The partition.
    pub pkey: Pkey,
    /// Its queue pair.
    pub qpn: Qpn,
    /// That queue pair's Q_Key.
    pub qkey: u32,
}

layout! {
    pub(super) struct InfoLayout {
        base_version: u8,
        class_version: u8,
        capabilities: U16,
        capabilities_time: U32,
        gid: [u8; 16],
        traffic_class: u8,
        level_flow: U24,
        lid: U16,
        pkey: U16,
        reserved: u8,
        qpn: U24,
        qkey: U32,
        trap_address: [u8; 32],
    }
}

impl Record for ClassPortInfo {
    type Layout = InfoLayout;

    fn parse(wire: &InfoLayout) -> Self {
        Self {
            base_version: wire.base_version,
            class_version: wire.class_version,
            capabilities: wire.capabilities.get(),
            capabilities_2: wire.capabilities_time.get() >> 5,
            response_time: Timeout::from_exponent((wire.capabilities_time.get() & 0x1f) as u8),
            redirect: Redirection {
                gid: Gid(wire.gid),
                traffic_class: wire.traffic_class,
                service_level: (wire.level_flow.get() >> 20) as u8,
                flow_label: wire.level_flow.get() & FLOW_LABEL,
                lid: Lid(wire.lid.get()),
                pkey: Pkey(wire.pkey.get()),
                qpn: Qpn(wire.qpn.get()),
                qkey: wire.qkey.get(),
            },
        }
    }

    fn encode(&self) -> InfoLayout {
        let to = &self.redirect;
        let response_time = u32::from(self.response_time.exponent());
        InfoLayout {
            base_version: self.base_version,
            class_version: self.class_version,
            capabilities: self.capabilities.into(),
            capabilities_time: (self.capabilities_2 << 5 | response_time).into(),
            gid: to.gid.0,
            traffic_class: to.traffic_class,
            level_flow: (u32::from(to.service_level) << 20 | to.flow_label & FLOW_LABEL).into(),
            lid: to.lid.0.into(),
            pkey: to.pkey.0.into(),
            qpn: to.qpn.0.into(),
            qkey: to.qkey.into(),
            ..FromZeros::new_zeroed()
        }
    }
}
