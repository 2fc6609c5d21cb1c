//! The parts that a received REQ and a SIDR_REQ have in common: the path back, the service ID and
//! the IP header. `roce` and `infiniband` check them and build an `Arrival`.

use ibcm_mad::cm::{IpHeader, IpHeaderError, RejectReason, Request, SidrRequest};
use ibcm_mad::port::MadAddress;
use ibcm_mad::{Lid, Mtu, Path, ServiceId, Timeout};

use crate::port::Port;

#[derive(Clone, Copy)]
pub(crate) struct Inbound<'a> {
    /// The path from us back to the requester.
    pub path: Path,
    pub service_id: ServiceId,
    private_data: &'a [u8],
}

impl<'a> Inbound<'a> {
    pub fn of_request(request: &'a Request) -> Self {
        let path = request.path_back(&request.primary);
        Self { path, service_id: request.service_id, private_data: &request.private_data }
    }

    /// A SIDR_REQ has no path in it, so the path is taken from the MAD's own address. Without a
    /// GRH, the requester's GID stays zero.
    pub fn of_lookup(
        port: &Port,
        from: &MadAddress,
        lookup: &'a SidrRequest,
    ) -> Result<Self, RejectReason> {
        let packet = from.vector.global.unwrap_or_default();
        let entry = port.look_up(|cache| cache.entry_at(packet.gid_index).ok()?);
        let path = Path {
            source: entry.ok_or(RejectReason::InvalidGid)?.gid,
            destination: packet.gid,
            source_lid: Lid(0),
            destination_lid: from.vector.lid,
            pkey: lookup.pkey,
            flow_label: packet.flow_label,
            hop_limit: packet.hop_limit,
            traffic_class: packet.traffic_class,
            service_level: from.vector.service_level,
            mtu: Mtu::Bytes256,
            rate: 0,
            packet_lifetime: Timeout::default(),
        };
        Ok(Self { path, service_id: lookup.service_id, private_data: &lookup.private_data })
    }

    /// The rdma_cm IP header in the private data, or `None` for an AF_IB request.
    pub fn ip_header(&self) -> Result<Option<IpHeader>, RejectReason> {
        match IpHeader::parse(self.private_data) {
            Ok((header, _)) => Ok(Some(header)),
            Err(IpHeaderError::Absent) => Ok(None),
            Err(_) => Err(RejectReason::Consumer),
        }
    }
}
