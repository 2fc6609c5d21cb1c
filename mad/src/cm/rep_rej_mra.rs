//! The three answers to a request, REP, REJ and MRA: their values and wire layouts.
//!
//! The crate `ibcm_cm_core` decides when to send them. Linux builds them in `cm_format_rep`,
//! `cm_format_rej` and `cm_format_mra`.

use zerocopy::big_endian::{U16, U32, U64};

use super::{AdditionalInfo, Ece};
use crate::bits::{U24, join, split};
use crate::{CommId, Guid, Psn, Qpn, Timeout};

wire_enum! {
    /// The message that an MRA or REJ is about.
    Answered(u8) {
        Request = 0 => "REQ",
        Reply = 1 => "REP",
        Other = 2 => "other",
    }
}

wire_enum! {
    /// Why a connection was refused.
    RejectReason(u16) {
        NoQueuePair = 1 => "no QP available",
        NoEec = 2 => "no EEC available",
        NoResources = 3 => "no resources available",
        Timeout = 4 => "timeout",
        Unsupported = 5 => "unsupported request",
        InvalidCommId = 6 => "invalid comm ID",
        InvalidCommInstance = 7 => "invalid comm instance",
        InvalidServiceId = 8 => "invalid service ID",
        InvalidTransport = 9 => "invalid transport type",
        StaleConnection = 10 => "stale connection",
        NoRdc = 11 => "RDC does not exist",
        InvalidGid = 12 => "invalid GID",
        InvalidLid = 13 => "invalid LID",
        InvalidServiceLevel = 14 => "invalid service level",
        InvalidTrafficClass = 15 => "invalid traffic class",
        InvalidHopLimit = 16 => "invalid hop limit",
        InvalidRate = 17 => "invalid packet rate",
        InvalidAlternateGid = 18 => "invalid alternate GID",
        InvalidAlternateLid = 19 => "invalid alternate LID",
        InvalidAlternateServiceLevel = 20 => "invalid alternate service level",
        InvalidAlternateTrafficClass = 21 => "invalid alternate traffic class",
        InvalidAlternateHopLimit = 22 => "invalid alternate hop limit",
        InvalidAlternateRate = 23 => "invalid alternate packet rate",
        PortAndCmRedirect = 24 => "port and CM redirect",
        PortRedirect = 25 => "port redirect",
        InvalidMtu = 26 => "invalid path MTU",
        InsufficientResponderResources = 27 => "insufficient responder resources",
        Consumer = 28 => "consumer reject",
        RnrRetryCount = 29 => "RNR retry count refused",
        DuplicateCommId = 30 => "duplicate comm ID",
        UnsupportedClassVersion = 31 => "unsupported class version",
        InvalidFlowLabel = 32 => "invalid flow label",
        InvalidAlternateFlowLabel = 33 => "invalid alternate flow label",
        UnsupportedVendorOption = 35 => "unsupported vendor option",
    }
}

/// REP: the acceptance of a request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply {
    /// The listener's comm ID.
    pub sender: CommId,
    /// The requester's comm ID.
    pub receiver: CommId,
    /// The listener's vendor options.
    pub ece: Ece,
    /// For RD only.
    pub qkey: u32,
    /// The listener's queue pair.
    pub qpn: Qpn,
    /// For RD; XRC carries its QPN here.
    pub eecn: u32,
    /// The first PSN that the listener expects to *receive*.
    pub starting_psn: Psn,
    /// How many reads and atomics the listener serves at once.
    pub responder_resources: u8,
    /// How many reads and atomics the listener will have outstanding.
    pub initiator_depth: u8,
    /// The longest that the listener's device takes to send an ACK.
    pub target_ack_delay: Timeout,
    /// 0 if the alternate path is accepted, 1 if none is supported, 2 if it is refused.
    pub failover: u8,
    /// Whether the listener's device sends receive credits.
    pub flow_control: bool,
    /// How often the *requester* resends when the listener has no receive posted.
    pub rnr_retry_count: u8,
    /// Whether the listener uses a shared receive queue.
    pub srq: bool,
    /// The listener's device.
    pub node_guid: Guid,
    /// The user's bytes.
    pub private_data: [u8; 196],
}

layout! {
    pub(super) struct ReplyLayout {
        sender: U32,
        receiver: U32,
        qkey: U32,
        qpn: U24,
        vendor_high: u8,
        eecn: U24,
        vendor_middle: u8,
        starting_psn: U24,
        vendor_low: u8,
        responder_resources: u8,
        initiator_depth: u8,
        delay_failover_flow: u8,
        rnr_srq: u8,
        node_guid: U64,
        private_data: [u8; 196],
    }
}

impl Reply {
    #[inline(always)]
    pub(super) fn parse(wire: &ReplyLayout) -> Self {
        let [target_ack_delay, failover, flow_control] = split(wire.delay_failover_flow, [5, 2, 1]);
        let [rnr_retry_count, srq] = split(wire.rnr_srq, [3, 1]);
        let vendor = U24([wire.vendor_high, wire.vendor_middle, wire.vendor_low]).get();
        Self {
            sender: CommId(wire.sender.get()),
            receiver: CommId(wire.receiver.get()),
            ece: Ece { vendor, options: 0 },
            qkey: wire.qkey.get(),
            qpn: Qpn(wire.qpn.get()),
            eecn: wire.eecn.get(),
            starting_psn: Psn(wire.starting_psn.get()),
            responder_resources: wire.responder_resources,
            initiator_depth: wire.initiator_depth,
            target_ack_delay: Timeout::from_exponent(target_ack_delay),
            failover,
            flow_control: flow_control != 0,
            rnr_retry_count,
            srq: srq != 0,
            node_guid: Guid(wire.node_guid.get()),
            private_data: wire.private_data,
        }
    }

    #[inline(always)]
    pub(super) fn encode(&self) -> ReplyLayout {
        let U24([vendor_high, vendor_middle, vendor_low]) = self.ece.vendor.into();
        ReplyLayout {
            sender: self.sender.0.into(),
            receiver: self.receiver.0.into(),
            qkey: self.qkey.into(),
            qpn: self.qpn.0.into(),
            vendor_high,
            eecn: self.eecn.into(),
            vendor_middle,
            starting_psn: self.starting_psn.0.into(),
            vendor_low,
            responder_resources: self.responder_resources,
            initiator_depth: self.initiator_depth,
            delay_failover_flow: join(
                [self.target_ack_delay.exponent(), self.failover, self.flow_control.into()],
                [5, 2, 1],
            ),
            rnr_srq: join([self.rnr_retry_count, self.srq.into()], [3, 1]),
            node_guid: self.node_guid.0.into(),
            private_data: self.private_data,
        }
    }
}

/// REJ: a refusal, or notice that the sender gave up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reject {
    /// The sender's comm ID. Meaningless in the refusal of a REQ.
    pub sender: CommId,
    /// The receiver's comm ID, or 0 if the sender never learnt it.
    pub receiver: CommId,
    /// What is refused.
    pub answered: Answered,
    /// Why.
    pub reason: RejectReason,
    /// With [`RejectReason::Timeout`], the sender's node GUID.
    pub info: AdditionalInfo,
    /// The user's bytes.
    pub private_data: [u8; 148],
}

layout! {
    pub(super) struct RejectLayout {
        sender: U32,
        receiver: U32,
        answered: u8,
        info_length: u8,
        reason: U16,
        info: [u8; 72],
        private_data: [u8; 148],
    }
}

impl Reject {
    /// A REJ without additional information or private data.
    pub fn new(sender: CommId, receiver: CommId, answered: Answered, reason: RejectReason) -> Self {
        let (info, private_data) = (AdditionalInfo::EMPTY, [0; 148]);
        Self { sender, receiver, answered, reason, info, private_data }
    }

    #[inline(always)]
    pub(super) fn parse(wire: &RejectLayout) -> Self {
        Self {
            sender: CommId(wire.sender.get()),
            receiver: CommId(wire.receiver.get()),
            answered: (wire.answered >> 6).into(),
            reason: wire.reason.get().into(),
            info: AdditionalInfo { length: wire.info_length >> 1, buffer: wire.info },
            private_data: wire.private_data,
        }
    }

    #[inline(always)]
    pub(super) fn encode(&self) -> RejectLayout {
        RejectLayout {
            sender: self.sender.0.into(),
            receiver: self.receiver.0.into(),
            answered: u8::from(self.answered) << 6,
            info_length: self.info.length << 1,
            reason: u16::from(self.reason).into(),
            info: self.info.buffer,
            private_data: self.private_data,
        }
    }
}

/// MRA: a message has arrived, and its answer will take longer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mra {
    /// The sender's comm ID.
    pub sender: CommId,
    /// The receiver's comm ID.
    pub receiver: CommId,
    /// What has arrived.
    pub answered: Answered,
    /// How much longer.
    pub service_timeout: Timeout,
    /// The user's bytes.
    pub private_data: [u8; 222],
}

layout! {
    pub(super) struct MraLayout {
        sender: U32,
        receiver: U32,
        answered: u8,
        service_timeout: u8,
        private_data: [u8; 222],
    }
}

impl Mra {
    #[inline(always)]
    pub(super) fn parse(wire: &MraLayout) -> Self {
        Self {
            sender: CommId(wire.sender.get()),
            receiver: CommId(wire.receiver.get()),
            answered: (wire.answered >> 6).into(),
            service_timeout: Timeout::from_exponent(wire.service_timeout >> 3),
            private_data: wire.private_data,
        }
    }

    #[inline(always)]
    pub(super) fn encode(&self) -> MraLayout {
        MraLayout {
            sender: self.sender.0.into(),
            receiver: self.receiver.0.into(),
            answered: u8::from(self.answered) << 6,
            service_timeout: self.service_timeout.exponent() << 3,
            private_data: self.private_data,
        }
    }
}

impl Mra {
    /// An MRA for the REQ with this comm ID, from an end that has no comm ID of its own yet.
    pub fn of_request(receiver: CommId, service_timeout: Timeout) -> Self {
        let (sender, answered) = (CommId(0), Answered::Request);
        Self { sender, receiver, answered, service_timeout, private_data: [0; 222] }
    }
}
