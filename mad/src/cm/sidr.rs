//! The messages of service ID resolution (SIDR), which finds the queue pair behind a datagram
//! service.
//!
//! The crate `ibcm_sidr` runs the exchange. Linux builds them in `cm_format_sidr_req` and
//! `cm_format_sidr_rep`.

use zerocopy::big_endian::{U16, U32, U64};

use super::{AdditionalInfo, Ece};
use crate::bits::U24;
use crate::{Pkey, Qpn, ServiceId};

wire_enum! {
    /// The outcome of a lookup.
    SidrStatus(u8) {
        Success = 0 => "success",
        Unsupported = 1 => "service ID not supported",
        Rejected = 2 => "rejected by the service",
        NoQueuePair = 3 => "no QP available",
        Redirect = 4 => "redirect",
        UnsupportedVersion = 5 => "unsupported class version",
    }
}

/// A lookup.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SidrRequest {
    /// The requester's number for the lookup, which comes back in the reply.
    pub request_id: u32,
    /// The partition.
    pub pkey: Pkey,
    /// What is asked for.
    pub service_id: ServiceId,
    /// For rdma_cm, an [`IpHeader`](super::IpHeader) and then the user's bytes.
    pub private_data: [u8; 216],
}

layout! {
    pub(super) struct SidrRequestLayout {
        request_id: U32,
        pkey: U16,
        reserved: U16,
        service_id: U64,
        private_data: [u8; 216],
    }
}

impl SidrRequest {
    pub(super) fn parse(wire: &SidrRequestLayout) -> Self {
        Self {
            request_id: wire.request_id.get(),
            pkey: Pkey(wire.pkey.get()),
            service_id: ServiceId(wire.service_id.get()),
            private_data: wire.private_data,
        }
    }

    pub(super) fn encode(&self) -> SidrRequestLayout {
        SidrRequestLayout {
            request_id: self.request_id.into(),
            pkey: self.pkey.0.into(),
            reserved: U16::ZERO,
            service_id: self.service_id.0.into(),
            private_data: self.private_data,
        }
    }
}

/// The answer to a lookup.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SidrReply {
    /// The request ID of the SIDR_REQ.
    pub request_id: u32,
    /// The outcome.
    pub status: SidrStatus,
    /// The service's vendor options.
    pub ece: Ece,
    /// Where to send.
    pub qpn: Qpn,
    /// The service ID of the SIDR_REQ.
    pub service_id: ServiceId,
    /// The key that datagrams must carry.
    pub qkey: u32,
    /// With a redirect, where to ask instead.
    pub info: AdditionalInfo,
    /// The user's bytes.
    pub private_data: [u8; 136],
}

layout! {
    pub(super) struct SidrReplyLayout {
        request_id: U32,
        status: u8,
        info_length: u8,
        vendor_high: [u8; 2],
        qpn: U24,
        vendor_low: u8,
        service_id: U64,
        qkey: U32,
        info: [u8; 72],
        private_data: [u8; 136],
    }
}

impl SidrReply {
    pub(super) fn parse(wire: &SidrReplyLayout) -> Self {
        let [high, middle] = wire.vendor_high;
        Self {
            request_id: wire.request_id.get(),
            status: wire.status.into(),
            ece: Ece { vendor: U24([high, middle, wire.vendor_low]).get(), options: 0 },
            qpn: Qpn(wire.qpn.get()),
            service_id: ServiceId(wire.service_id.get()),
            qkey: wire.qkey.get(),
            info: AdditionalInfo { length: wire.info_length, buffer: wire.info },
            private_data: wire.private_data,
        }
    }

    pub(super) fn encode(&self) -> SidrReplyLayout {
        let U24([vendor_high @ .., vendor_low]) = self.ece.vendor.into();
        SidrReplyLayout {
            request_id: self.request_id.into(),
            status: self.status.into(),
            info_length: self.info.length,
            vendor_high,
            qpn: self.qpn.0.into(),
            vendor_low,
            service_id: self.service_id.0.into(),
            qkey: self.qkey.into(),
            info: self.info.buffer,
            private_data: self.private_data,
        }
    }
}
