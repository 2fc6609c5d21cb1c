//! REQ, which asks for a connection, and the paths that it carries: their values and wire layouts.
//! Linux builds it in `cm_format_req`.

use zerocopy::FromZeros;
use zerocopy::big_endian::{U16, U32, U64};

use super::Ece;
use crate::bits::{U24, join, split};
use crate::{CommId, Gid, Guid, Lid, Mtu, Path, Pkey, Psn, Qpn, ServiceId, Timeout};

wire_enum! {
    /// The kind of connection: the 2-bit transport type, under the 3-bit extended one.
    Transport(u8) {
        ReliableConnected = 0 => "RC",
        UnreliableConnected = 1 => "UC",
        ReliableDatagram = 2 => "RD",
        ExtendedReliable = 7 => "XRC",
    }
}

/// A request for a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    /// The requester's comm ID.
    pub sender: CommId,
    /// The requester's vendor options.
    pub ece: Ece,
    /// What is asked for.
    pub service_id: ServiceId,
    /// The requester's device.
    pub node_guid: Guid,
    /// For RD only.
    pub qkey: u32,
    /// The requester's queue pair.
    pub qpn: Qpn,
    /// How many reads and atomics the requester can serve at once.
    pub responder_resources: u8,
    /// For RD only.
    pub eecn: u32,
    /// How many reads and atomics the requester wants to have outstanding.
    pub initiator_depth: u8,
    /// For RD only.
    pub remote_eecn: u32,
    /// How long the requester waits for an answer.
    pub remote_cm_timeout: Timeout,
    /// The kind of connection.
    pub transport: Transport,
    /// Whether the requester's device sends receive credits.
    pub flow_control: bool,
    /// The first PSN that the requester expects to *receive*.
    pub starting_psn: Psn,
    /// How long the requester may take to answer.
    pub local_cm_timeout: Timeout,
    /// Resends after a missing ACK, for both queue pairs.
    pub retry_count: u8,
    /// The partition.
    pub pkey: Pkey,
    /// The MTU of both queue pairs. It is not negotiated.
    pub mtu: Mtu,
    /// For RD only.
    pub rdc_exists: bool,
    /// How often the *other* end resends when the requester has no receive posted.
    pub rnr_retry_count: u8,
    /// How often either end may resend a CM message.
    pub max_cm_retries: u8,
    /// Whether the requester uses a shared receive queue.
    pub srq: bool,
    /// The path for data.
    pub primary: RequestedPath,
    /// The path to fail over to; see [`alternate_path`](Self::alternate_path).
    pub alternate: RequestedPath,
    /// For rdma_cm, an [`IpHeader`](super::IpHeader) and then the user's bytes.
    pub private_data: [u8; 92],
}

/// A path as a REQ or LAP carries it. Local means the sender's end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RequestedPath {
    /// The sender's LID.
    pub local_lid: Lid,
    /// The receiver's LID.
    pub remote_lid: Lid,
    /// The sender's GID.
    pub local_gid: Gid,
    /// The receiver's GID.
    pub remote_gid: Gid,
    /// The flow label, 20 bits.
    pub flow_label: u32,
    /// The code of the highest rate.
    pub rate: u8,
    /// The traffic class.
    pub traffic_class: u8,
    /// The hop limit.
    pub hop_limit: u8,
    /// The service level.
    pub service_level: u8,
    /// Whether both ends are in one subnet.
    pub subnet_local: bool,
    /// How long the receiver's queue pair should await an ACK.
    pub ack_timeout: Timeout,
}

layout! {
    pub(super) struct RequestLayout {
        sender: U32,
        reserved: u8,
        vendor: U24,
        service_id: U64,
        node_guid: U64,
        reserved_2: U32,
        qkey: U32,
        qpn: U24,
        responder_resources: u8,
        eecn: U24,
        initiator_depth: u8,
        remote_eecn: U24,
        timeout_transport_flow: u8,
        starting_psn: U24,
        timeout_retry: u8,
        pkey: U16,
        mtu_rdc_rnr: u8,
        retries_srq_extended: u8,
        primary: PathLayout,
        alternate: PathLayout,
        private_data: [u8; 92],
    }
}

layout! {
    struct PathLayout {
        local_lid: U16,
        remote_lid: U16,
        local_gid: [u8; 16],
        remote_gid: [u8; 16],
        flow_label: U24,
        rate: u8,
        traffic_class: u8,
        hop_limit: u8,
        level_local: u8,
        ack_timeout: u8,
    }
}

impl Request {
    /// The alternate path, which exists if its local LID is set (Linux: `cm_req_has_alt_path`).
    pub fn alternate_path(&self) -> Option<&RequestedPath> {
        (self.alternate.local_lid != Lid(0)).then_some(&self.alternate)
    }

    /// One of this request's paths, from the receiver back to the requester. Its packet lifetime
    /// is half of the ACK timeout (Linux: `cm_format_paths_from_req`).
    pub fn path_back(&self, path: &RequestedPath) -> Path {
        Path {
            source: path.remote_gid,
            destination: path.local_gid,
            source_lid: path.remote_lid,
            destination_lid: path.local_lid,
            pkey: self.pkey,
            flow_label: path.flow_label,
            hop_limit: path.hop_limit,
            traffic_class: path.traffic_class,
            service_level: path.service_level,
            mtu: self.mtu,
            rate: path.rate,
            packet_lifetime: Timeout::from_exponent(path.ack_timeout.exponent().saturating_sub(1)),
        }
    }

    #[inline(always)]
    pub(super) fn parse(wire: &RequestLayout) -> Self {
        let [remote_cm_timeout, transport, flow_control] =
            split(wire.timeout_transport_flow, [5, 2, 1]);
        let [local_cm_timeout, retry_count] = split(wire.timeout_retry, [5, 3]);
        let [mtu, rdc_exists, rnr_retry_count] = split(wire.mtu_rdc_rnr, [4, 1, 3]);
        let [max_cm_retries, srq, extended] = split(wire.retries_srq_extended, [4, 1, 3]);
        Self {
            sender: CommId(wire.sender.get()),
            ece: Ece { vendor: wire.vendor.get(), options: 0 },
            service_id: ServiceId(wire.service_id.get()),
            node_guid: Guid(wire.node_guid.get()),
            qkey: wire.qkey.get(),
            qpn: Qpn(wire.qpn.get()),
            responder_resources: wire.responder_resources,
            eecn: wire.eecn.get(),
            initiator_depth: wire.initiator_depth,
            remote_eecn: wire.remote_eecn.get(),
            remote_cm_timeout: Timeout::from_exponent(remote_cm_timeout),
            transport: (extended << 2 | transport).into(),
            flow_control: flow_control != 0,
            starting_psn: Psn(wire.starting_psn.get()),
            local_cm_timeout: Timeout::from_exponent(local_cm_timeout),
            retry_count,
            pkey: Pkey(wire.pkey.get()),
            mtu: mtu.into(),
            rdc_exists: rdc_exists != 0,
            rnr_retry_count,
            max_cm_retries,
            srq: srq != 0,
            primary: RequestedPath::parse(&wire.primary),
            alternate: RequestedPath::parse(&wire.alternate),
            private_data: wire.private_data,
        }
    }

    #[inline(always)]
    pub(super) fn encode(&self) -> RequestLayout {
        let transport = u8::from(self.transport);
        RequestLayout {
            sender: self.sender.0.into(),
            vendor: self.ece.vendor.into(),
            service_id: self.service_id.0.into(),
            node_guid: self.node_guid.0.into(),
            qkey: self.qkey.into(),
            qpn: self.qpn.0.into(),
            responder_resources: self.responder_resources,
            eecn: self.eecn.into(),
            initiator_depth: self.initiator_depth,
            remote_eecn: self.remote_eecn.into(),
            timeout_transport_flow: join(
                [self.remote_cm_timeout.exponent(), transport, self.flow_control.into()],
                [5, 2, 1],
            ),
            starting_psn: self.starting_psn.0.into(),
            timeout_retry: join([self.local_cm_timeout.exponent(), self.retry_count], [5, 3]),
            pkey: self.pkey.0.into(),
            mtu_rdc_rnr: join(
                [self.mtu.into(), self.rdc_exists.into(), self.rnr_retry_count],
                [4, 1, 3],
            ),
            retries_srq_extended: join(
                [self.max_cm_retries, self.srq.into(), transport >> 2],
                [4, 1, 3],
            ),
            primary: self.primary.encode(),
            alternate: self.alternate.encode(),
            private_data: self.private_data,
            ..FromZeros::new_zeroed()
        }
    }
}

impl RequestedPath {
    #[inline(always)]
    fn parse(wire: &PathLayout) -> Self {
        let [service_level, subnet_local] = split(wire.level_local, [4, 1]);
        Self {
            local_lid: Lid(wire.local_lid.get()),
            remote_lid: Lid(wire.remote_lid.get()),
            local_gid: Gid(wire.local_gid),
            remote_gid: Gid(wire.remote_gid),
            flow_label: wire.flow_label.get() >> 4,
            rate: wire.rate & 0x3f,
            traffic_class: wire.traffic_class,
            hop_limit: wire.hop_limit,
            service_level,
            subnet_local: subnet_local != 0,
            ack_timeout: Timeout::from_exponent(wire.ack_timeout >> 3),
        }
    }

    #[inline(always)]
    fn encode(&self) -> PathLayout {
        PathLayout {
            local_lid: self.local_lid.0.into(),
            remote_lid: self.remote_lid.0.into(),
            local_gid: self.local_gid.0,
            remote_gid: self.remote_gid.0,
            flow_label: (self.flow_label << 4).into(),
            rate: self.rate & 0x3f,
            traffic_class: self.traffic_class,
            hop_limit: self.hop_limit,
            level_local: join([self.service_level, self.subnet_local.into()], [4, 1]),
            ack_timeout: self.ack_timeout.exponent() << 3,
        }
    }
}
