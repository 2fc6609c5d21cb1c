//! LAP and APR, which give an open connection a new alternate path: their values and wire layouts.
//! Linux reads a LAP in `cm_lap_handler`.

use zerocopy::big_endian::{U16, U32};

use super::{AdditionalInfo, RequestedPath};
use crate::bits::{U24, join, split};
use crate::{CommId, Gid, Lid, Qpn, Timeout};

wire_enum! {
    /// Whether an alternate path was loaded, or why not.
    AlternatePathStatus(u8) {
        Loaded = 0 => "loaded",
        InvalidCommId = 1 => "invalid comm ID",
        Unsupported = 2 => "alternate paths not supported",
        Rejected = 3 => "rejected",
        Redirect = 4 => "redirect",
        IsCurrent = 5 => "it is the primary path",
        InvalidQpn = 6 => "invalid QPN",
        InvalidLid = 7 => "invalid LID",
        InvalidGid = 8 => "invalid GID",
        InvalidFlowLabel = 9 => "invalid flow label",
        InvalidTrafficClass = 10 => "invalid traffic class",
        InvalidHopLimit = 11 => "invalid hop limit",
        InvalidRate = 12 => "invalid packet rate",
        InvalidServiceLevel = 13 => "invalid service level",
    }
}

/// LAP: the proposal of an alternate path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LoadAlternatePath {
    /// The sender's comm ID.
    pub sender: CommId,
    /// The receiver's comm ID.
    pub receiver: CommId,
    /// The receiver's queue pair.
    pub receiver_qpn: Qpn,
    /// How long the sender waits for the answer.
    pub remote_cm_timeout: Timeout,
    /// The path.
    pub path: RequestedPath,
    /// The user's bytes.
    pub private_data: [u8; 168],
}

layout! {
    /// A LAP's path has the same fields as a REQ's, in another order.
    pub(super) struct LoadLayout {
        sender: U32,
        receiver: U32,
        reserved: U32,
        receiver_qpn: U24,
        remote_cm_timeout: u8,
        reserved_2: U32,
        local_lid: U16,
        remote_lid: U16,
        local_gid: [u8; 16],
        remote_gid: [u8; 16],
        flow_label: U24,
        traffic_class: u8,
        hop_limit: u8,
        rate: u8,
        level_local: u8,
        ack_timeout: u8,
        private_data: [u8; 168],
    }
}

impl LoadAlternatePath {
    pub(super) fn parse(wire: &LoadLayout) -> Self {
        let [service_level, subnet_local] = split(wire.level_local, [4, 1]);
        Self {
            sender: CommId(wire.sender.get()),
            receiver: CommId(wire.receiver.get()),
            receiver_qpn: Qpn(wire.receiver_qpn.get()),
            remote_cm_timeout: Timeout::from_exponent(wire.remote_cm_timeout >> 3),
            path: RequestedPath {
                local_lid: Lid(wire.local_lid.get()),
                remote_lid: Lid(wire.remote_lid.get()),
                local_gid: Gid(wire.local_gid),
                remote_gid: Gid(wire.remote_gid),
                flow_label: wire.flow_label.get() >> 4,
                traffic_class: wire.traffic_class,
                hop_limit: wire.hop_limit,
                rate: wire.rate & 0x3f,
                service_level,
                subnet_local: subnet_local != 0,
                ack_timeout: Timeout::from_exponent(wire.ack_timeout >> 3),
            },
            private_data: wire.private_data,
        }
    }

    pub(super) fn encode(&self) -> LoadLayout {
        let path = &self.path;
        LoadLayout {
            sender: self.sender.0.into(),
            receiver: self.receiver.0.into(),
            reserved: U32::ZERO,
            receiver_qpn: self.receiver_qpn.0.into(),
            remote_cm_timeout: self.remote_cm_timeout.exponent() << 3,
            reserved_2: U32::ZERO,
            local_lid: path.local_lid.0.into(),
            remote_lid: path.remote_lid.0.into(),
            local_gid: path.local_gid.0,
            remote_gid: path.remote_gid.0,
            flow_label: (path.flow_label << 4).into(),
            traffic_class: path.traffic_class,
            hop_limit: path.hop_limit,
            rate: path.rate & 0x3f,
            level_local: join([path.service_level, path.subnet_local.into()], [4, 1]),
            ack_timeout: path.ack_timeout.exponent() << 3,
            private_data: self.private_data,
        }
    }
}

/// APR: the answer to a LAP.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AlternatePathResponse {
    /// The sender's comm ID.
    pub sender: CommId,
    /// The receiver's comm ID.
    pub receiver: CommId,
    /// Whether the path was loaded, or why not.
    pub status: AlternatePathStatus,
    /// With a refusal, a value that would do.
    pub info: AdditionalInfo,
    /// The user's bytes.
    pub private_data: [u8; 148],
}

layout! {
    pub(super) struct ResponseLayout {
        sender: U32,
        receiver: U32,
        info_length: u8,
        status: u8,
        reserved: U16,
        info: [u8; 72],
        private_data: [u8; 148],
    }
}

impl AlternatePathResponse {
    pub(super) fn parse(wire: &ResponseLayout) -> Self {
        Self {
            sender: CommId(wire.sender.get()),
            receiver: CommId(wire.receiver.get()),
            status: wire.status.into(),
            info: AdditionalInfo { length: wire.info_length, buffer: wire.info },
            private_data: wire.private_data,
        }
    }

    pub(super) fn encode(&self) -> ResponseLayout {
        ResponseLayout {
            sender: self.sender.0.into(),
            receiver: self.receiver.0.into(),
            info_length: self.info.length,
            status: self.status.into(),
            reserved: U16::ZERO,
            info: self.info.buffer,
            private_data: self.private_data,
        }
    }
}
